#include "daemon/server/answers.hpp"

#include "daemon/prewarm/recording.hpp"
#include "daemon/recipes/command.hpp"
#include "daemon/recipes/extension.hpp"
#include "daemon/recipes/op_comments.hpp"
#include "daemon/recipes/op_kernel_list.hpp"
#include "daemon/recipes/op_kernels.hpp"
#include "daemon/recipes/op_library.hpp"
#include "daemon/recipes/variants.hpp"

namespace opkiln::daemon {
namespace {

using client::ParamKind;

// With no host code to launch it, a kernel must be callable from outside.
void refuse_opaque_params(const OpDescription& op, const client::Functions& kernels) {
  for (const client::Function& kernel : kernels) {
    const auto opaque = std::ranges::find(kernel.params, ParamKind::opaque, &client::Param::kind);
    if (opaque != kernel.params.end()) {
      fail(
          "{}: the kernel {} cannot be called: its parameter '{}' has the unsupported type '{}'. "
          "Use a number or a pointer to numbers, or launch it from host code.",
          op.name, kernel.name, opaque->name, opaque->type);
    }
  }
}

client::ServedFile served(cache::Entry entry) {
  return {entry.record->artifact.hex(), std::move(entry.file), std::move(entry.artifact),
          entry.is_foreign};
}

CpuTarget callers_cpu(const Session& session) {
  return cpu_target(session.caller.cpu, session.settings.cpu);
}

client::LoadedOp load_op(Builder& builder, const Session& session, const client::OpSpec& spec) {
  const OpDescription op = describe_op(spec, session.caller);
  client::LoadedOp loaded{.name = op.name};
  if (!op.host.sources.empty()) {
    cache::Entry library = obtain_op_library(builder, session, op, callers_cpu(session)).entry;
    loaded.functions = documented_functions(*library.record, op.host);
    loaded.library = served(std::move(library));
  }
  if (!op.device.sources.empty()) {
    const cache::Entry list = obtain_kernel_list(builder, session, op).entry;
    append(loaded.functions, documented_functions(*list.record, op.device));
    DeviceSources device = device_sources(op, *list.record);
    device.spec = spec;
    device.directory = session.caller.directory;
    loaded.device_sources = pack(device);
  }
  if (op.host.sources.empty()) {
    refuse_opaque_params(op, loaded.functions);
  }
  if (loaded.functions.empty()) {
    fail(R"({} has nothing to call. Declare its functions extern "C", or its kernels __global__.)",
         op.name);
  }
  return loaded;
}

std::string answer_load(Builder& builder, const Session& session, const client::OpSpec& spec) {
  return serve_recorded(
      session, [&] { return entry_for(session, {spec, session.caller.directory}); },
      [&] { return pack(load_op(builder, session, spec)); });
}

std::string answer_kernels(Builder& builder, const Session& session,
                           const client::KernelsSpec& spec) {
  const auto sources = unpack<DeviceSources>(spec.device_sources);
  const std::string kernel = normalise_instantiation(spec.instantiation);
  const GpuWish gpu{.arch = {.capability = spec.gpu.capability}, .driver = spec.gpu.driver};
  const auto entry = [&] {
    return entry_for(session, {sources.spec, sources.directory, {kernel}}, gpu);
  };
  return serve_recorded(session, entry, [&] {
    cache::Entry code = obtain_kernels(builder, session, sources, kernel, gpu).entry;
    return pack(client::LoadedKernels{
        std::move(code.artifact),
        documented_functions(*code.record, unpack<Snapshot>(sources.snapshot))});
  });
}

std::string answer_extension(Builder& builder, const Session& session,
                             const client::ExtensionSpec& spec) {
  note_last_load(session, spec);
  return serve_recorded(
      session, [&] { return entry_for(session, spec); },
      [&] {
        return pack(served(obtain_extension(builder, session, spec, callers_cpu(session)).entry));
      });
}

}  // namespace

std::string answer(Builder& builder, const Session& session, client::Message& request) {
  switch (request.kind) {
    case client::MessageKind::load:
      return answer_load(builder, session, unpack<client::OpSpec>(request.part(1)));
    case client::MessageKind::kernels:
      return answer_kernels(builder, session, unpack<client::KernelsSpec>(request.part(1)));
    case client::MessageKind::extension:
      return answer_extension(builder, session, unpack<client::ExtensionSpec>(request.part(1)));
    case client::MessageKind::compile:
      return pack(answer_command(builder, session, unpack<client::CompileSpec>(request.part(1))));
    default:
      fail("the daemon does not know this kind of request. Reinstall opkiln.");
  }
}

}  // namespace opkiln::daemon
