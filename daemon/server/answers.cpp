#include "daemon/server/answers.hpp"

#include <algorithm>

#include "client/codec.hpp"
#include "client/error.hpp"
#include "daemon/extension/extension.hpp"
#include "daemon/op/device_code.hpp"
#include "daemon/op/device_scan.hpp"
#include "daemon/op/host_library.hpp"
#include "daemon/op/variants.hpp"
#include "daemon/prewarm/recording.hpp"

namespace opkiln::daemon {
namespace {

using client::ParamKind;

// With no host code to launch it, a kernel must be callable from outside.
void refuse_opaque_params(const OpDescription& op, const std::string& signatures) {
  for (const client::Function& kernel : client::decode_functions(signatures)) {
    const auto opaque = std::ranges::find(kernel.params, ParamKind::opaque, &client::Param::kind);
    if (opaque != kernel.params.end()) {
      client::fail(
          "{}: the kernel {} cannot be called: its parameter '{}' has the unsupported type '{}'. "
          "Use a number or a pointer to numbers, or launch it from host code.",
          op.name, kernel.name, opaque->name, opaque->type);
    }
  }
}

std::vector<std::string> answer_load(Builder& builder, const Session& session,
                                     const client::OpSpec& spec) {
  const OpDescription op = describe_op(spec, session.caller);
  std::vector<std::string> parts(6);
  auto& name = parts[0];
  auto& library = parts[1];
  auto& library_digest = parts[2];
  auto& functions = parts[3];
  auto& kernels = parts[4];
  auto& sources = parts[5];
  name = op.name;
  if (!op.host.sources.empty()) {
    const CpuTarget target = cpu_target(session.caller.cpu, session.settings.cpu);
    cache::Entry host = obtain_host_library(builder, session, op, target).entry;
    library = std::move(host.artifact);
    library_digest = host.record->artifact.hex();
    functions = host.record->signatures;
  }
  if (!op.device.sources.empty()) {
    cache::Entry scan = obtain_device_scan(builder, session, op).entry;
    kernels = scan.record->signatures;
    DeviceSources device = device_sources(op, std::move(scan.artifact));
    device.spec = client::encode(spec);
    device.directory = session.caller.directory;
    sources = encode(device);
    if (op.host.sources.empty()) {
      refuse_opaque_params(op, kernels);
    }
  }
  static const std::string none = client::encode_functions({});
  if ((functions.empty() || functions == none) && (kernels.empty() || kernels == none)) {
    client::fail(
        R"({} has nothing to call. Declare its functions extern "C", or its kernels __global__.)",
        op.name);
  }
  return parts;
}

std::vector<std::string> answer_kernels(Builder& builder, const Session& session,
                                        client::Message& request) {
  const DeviceSources sources = decode_device_sources(request.part(1));
  const std::string kernel = normalise_instantiation(request.part(2));
  const client::GpuTarget target = client::decode_gpu_target(request.part(3));
  const GpuWish gpu{.arch = {.capability = target.capability}, .driver = target.driver};
  const auto entry = [&] {
    return entry_for(session, {client::decode_op_spec(sources.spec), sources.directory, {kernel}},
                     gpu);
  };
  return serve_recorded(session, entry, [&]() -> std::vector<std::string> {
    cache::Entry code = obtain_device_code(builder, session, sources, kernel, gpu).entry;
    return {std::move(code.artifact), code.record->signatures};
  });
}

std::vector<std::string> answer_extension(Builder& builder, const Session& session,
                                          const client::ExtensionSpec& spec) {
  const CpuTarget target = cpu_target(session.caller.cpu, session.settings.cpu);
  cache::Entry library = obtain_extension(builder, session, spec, target).entry;
  std::vector<std::string> parts(2);
  parts[0] = std::move(library.artifact);
  parts[1] = library.record->artifact.hex();
  return parts;
}

}  // namespace

std::vector<std::string> answer(Builder& builder, const Session& session,
                                client::Message& request) {
  switch (request.kind) {
    case client::MessageKind::load: {
      const client::OpSpec spec = client::decode_op_spec(request.part(1));
      return serve_recorded(
          session, [&] { return entry_for(session, {spec, session.caller.directory}); },
          [&] { return answer_load(builder, session, spec); });
    }
    case client::MessageKind::kernels:
      return answer_kernels(builder, session, request);
    case client::MessageKind::extension: {
      const client::ExtensionSpec spec = client::decode_extension_spec(request.part(1));
      return serve_recorded(
          session, [&] { return entry_for(session, spec); },
          [&] { return answer_extension(builder, session, spec); });
    }
    default:
      client::fail("the daemon does not know this kind of request. Reinstall opkiln.");
  }
}

}  // namespace opkiln::daemon
