#include "daemon/executors/node.hpp"

#include <sys/resource.h>

#include "daemon/executors/unpacked_job.hpp"

namespace opkiln::daemon {
namespace {

// A scheduler kills the largest process of a job that outgrows its memory, which is the compiler.
bool has_used_most_of(std::uint64_t granted_bytes) {
  rusage usage{};
  getrusage(RUSAGE_CHILDREN, &usage);
  return granted_bytes != 0 &&
         static_cast<std::uint64_t>(usage.ru_maxrss) * 1024 > granted_bytes / 4 * 3;
}

NodeReply run_job(const RemoteJob& job) {
  client::Caller caller = job.caller;
  caller.directory = "/";
  if (const auto folder = variable(client::current_environment(), "TMPDIR")) {
    caller.environment["TMPDIR"] = *folder;
  }
  Session session(caller, Purpose::serve);
  session.settings.compile_timeout = Seconds(job.timeout);
  session.access.warn = [](const std::string&) {};
  const ScratchDir scratch(caller);
  const ScratchDir inputs(caller);
  const Toolchain& toolchain = job.unit.toolchain;
  try {
    if (toolchain_identity(session, job.unit) != job.toolchain) {
      return {NodeReply::unfit_node, toolchain.label + ", or its -march=native, differs from ours"};
    }
  } catch (const Error&) {
    return {NodeReply::unfit_node, toolchain.label + " does not run"};
  }
  const std::string& folder = job.unit.kind == UnitKind::image ? scratch.path() : inputs.path();
  const UnpackedJob opened(job, folder);
  CompileUnit unit = opened.unit();
  unit.toolchain.probed = unit.toolchain.probe_again(session);
  session.caller.environment = opened.environment(caller.environment);
  Built built = run_unit(session, unit, scratch);
  // nvcc's line tables name the folder, as they would name pip's.
  if (!unit.toolchain.cuda && contains(built.artifact, folder)) {
    built.uncacheable.add({"its object names the node's folder"});
  }
  if (!built.uncacheable.reason.empty()) {
    return {NodeReply::failed, built.uncacheable.reason};
  }
  built.record.artifact_size = built.artifact.size();
  return {NodeReply::done, pack(RemoteResult{encode_record(opened.senders_record(built.record)),
                                             std::move(built.artifact)})};
}

}  // namespace

NodeReply answer_on_node(const std::string& request, std::uint64_t granted_bytes) try {
  const auto [opkiln, job] = unpack<RemoteRequest>(request);
  return opkiln == opkiln_identity() ? run_job(unpack<RemoteJob>(job))
                                     : NodeReply{NodeReply::unfit_node, "opkiln differs from ours"};
} catch (const std::exception& error) {
  return {has_used_most_of(granted_bytes) ? NodeReply::out_of_memory : NodeReply::failed,
          error.what()};
}

}  // namespace opkiln::daemon
