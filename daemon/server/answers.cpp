#include "daemon/server/answers.hpp"

#include "cache/team/withdrawals.hpp"
#include "daemon/prewarm/recording.hpp"
#include "daemon/recipes/command/command.hpp"
#include "daemon/recipes/extension/extension.hpp"
#include "daemon/recipes/jit/files.hpp"
#include "daemon/recipes/op/comments.hpp"
#include "daemon/recipes/op/kernel_list.hpp"
#include "daemon/recipes/op/kernels.hpp"
#include "daemon/recipes/op/library.hpp"
#include "daemon/recipes/wheel/wheels.hpp"

namespace opkiln::daemon {
namespace {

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
  const GpuRequest gpu{.arch = {.capability = spec.gpu.capability}, .driver = spec.gpu.driver};
  const auto entry = [&] {
    return entry_for(session, {sources.spec, sources.directory, spec.kernels}, gpu);
  };
  return serve_recorded(session, entry, [&] {
    cache::Entry code = obtain_kernels(builder, session, sources, spec.kernels, gpu).entry;
    return pack(client::LoadedKernels{
        std::move(code.artifact),
        documented_functions(*code.record, unpack<SourceSnapshot>(sources.snapshot))});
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

std::string list_withdrawals(cache::Cache& cache, const Session& session, const std::string& kind) {
  // Any lookup makes a new daemon catch up with the team store first.
  cache.list_key(session.access, {}, cache::Lookup::local);
  return join(cache::dropped_as_withdrawn(session.settings.cache_dir, kind), "\n");
}

void finish_uploads(cache::Cache& cache, const Session& session) {
  session.progress("uploading to the remote cache");
  if (const Words failures = cache.finish_uploads(session.access); !failures.empty()) {
    fail("{}{}.", failures.front(),
         failures.size() > 1 ? fmt::format(" ({} uploads failed in all)", failures.size()) : "");
  }
}

}  // namespace

std::string answer(Builder& builder, const Session& session, client::Message& request,
                   std::shared_ptr<void>& lease) {
  const auto wheel = [&] { return unpack<client::WheelSpec>(request.part(1)); };
  const auto recording = [&] {
    Session copy = session;
    copy.note_jit_record = [&](const cache::Record& used) { record_jit_use(session, used); };
    return copy;
  };
  switch (request.kind) {
    case client::MessageKind::load:
      return answer_load(builder, session, unpack<client::OpSpec>(request.part(1)));
    case client::MessageKind::kernels:
      return answer_kernels(builder, session, unpack<client::KernelsSpec>(request.part(1)));
    case client::MessageKind::extension:
      return answer_extension(builder, session, unpack<client::ExtensionSpec>(request.part(1)));
    case client::MessageKind::compile:
      return pack(
          answer_command(builder, recording(), unpack<client::CompileSpec>(request.part(1))));
    case client::MessageKind::find_files:
      return pack(
          find_jit_files(builder, recording(), unpack<client::FilesSpec>(request.part(1)), lease));
    case client::MessageKind::keep_files:
      return pack(keep_jit_files(builder, recording(), unpack<client::FilesSpec>(request.part(1))));
    case client::MessageKind::files_folder:
      return jit_files_folder(session);
    case client::MessageKind::find_wheels:
      return pack(find_wheels(builder.cache(), session, wheel()));
    case client::MessageKind::wheels_named:
      return pack(wheels_named(builder.cache(), session, wheel().details.name));
    case client::MessageKind::fetch_wheel:
      return fetch_wheel(builder.cache(), session, wheel(), lease);
    case client::MessageKind::keep_wheel:
      keep_wheel(builder.cache(), session, wheel());
      return "";
    case client::MessageKind::finish_uploads:
      finish_uploads(builder.cache(), session);
      return "";
    case client::MessageKind::withdrawals:
      return list_withdrawals(builder.cache(), session, request.part(1));
    default:
      fail("the daemon does not know this kind of request. Reinstall opkiln.");
  }
}

}  // namespace opkiln::daemon
