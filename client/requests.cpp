#include "client/requests.hpp"

#include "client/codec.hpp"
#include "client/connection.hpp"
#include "client/limits.hpp"

namespace opkiln::client {

LoadedOp request_op(const OpSpec& spec, const Interrupted& interrupted) {
  check_source_size(spec.op, spec.source ? spec.source->size() : 0);
  Message reply = ask_daemon(MessageKind::load, {encode(spec)}, interrupted);
  LoadedOp op{.name = std::move(reply.part(0)),
              .library = std::move(reply.part(1)),
              .library_digest = std::move(reply.part(2)),
              .functions = decode_functions(reply.part(3)),
              .device_sources = std::move(reply.part(5))};
  for (Function& kernel : decode_functions(reply.part(4))) {
    op.functions.push_back(std::move(kernel));
  }
  return op;
}

LoadedKernels request_kernels(std::string_view device_sources, std::string_view instantiation,
                              GpuTarget gpu, const Interrupted& interrupted) {
  Message reply =
      ask_daemon(MessageKind::kernels, {device_sources, instantiation, encode(gpu)}, interrupted);
  return {.image = std::move(reply.part(0)), .kernels = decode_functions(reply.part(1))};
}

BuiltExtension request_extension(const ExtensionSpec& spec, const Interrupted& interrupted) {
  for (const auto& [path, text] : spec.texts) {
    check_source_size(path, text.size());
  }
  Message reply = ask_daemon(MessageKind::extension, {encode(spec)}, interrupted);
  return {.bytes = std::move(reply.part(0)), .digest = std::move(reply.part(1))};
}

}  // namespace opkiln::client
