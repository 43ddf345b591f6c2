#include "client/protocol/requests.hpp"

#include "client/protocol/connection.hpp"
#include "client/protocol/limits.hpp"

namespace opkiln::client {

LoadedOp request_op(const OpSpec& spec, ReplyOptions options, const Requester& requester) {
  k_source_limit.check(spec.op, spec.source ? spec.source->size() : 0);
  return unpack<LoadedOp>(ask_daemon(MessageKind::load, pack(spec), options, requester));
}

LoadedKernels request_kernels(const KernelsSpec& spec, const Requester& requester) {
  return unpack<LoadedKernels>(ask_daemon(MessageKind::kernels, pack(spec), {}, requester));
}

ServedFile request_extension(const ExtensionSpec& spec, ReplyOptions options,
                             const Requester& requester) {
  for (const auto& [path, text] : spec.texts) {
    k_source_limit.check(path, text.size());
  }
  return unpack<ServedFile>(ask_daemon(MessageKind::extension, pack(spec), options, requester));
}

CompileReply request_compile(const CompileSpec& spec, const Requester& requester) {
  return unpack<CompileReply>(ask_daemon(MessageKind::compile, pack(spec), {}, requester));
}

FoundFiles find_files(const FilesSpec& spec, Descriptor& build_lock, const Requester& requester) {
  return unpack<FoundFiles>(
      ask_daemon(MessageKind::find_files, pack(spec), {}, requester, &build_lock));
}

FoundFiles keep_files(const FilesSpec& spec, const Requester& requester) {
  return unpack<FoundFiles>(ask_daemon(MessageKind::keep_files, pack(spec), {}, requester));
}

std::string files_folder(const Requester& requester) {
  return ask_daemon(MessageKind::files_folder, "", {}, requester);
}

}  // namespace opkiln::client
