#include "daemon/compile/travel.hpp"

#include <sys/resource.h>

#include "client/protocol/installation.hpp"
#include "daemon/compile/judge.hpp"
#include "daemon/compile/parcel.hpp"

namespace opkiln::daemon {
namespace {

// Its layout must stay, so that any opkiln can tell that it is not the sender's.
struct StepRequest {
  std::string opkiln;
  std::string order;

  OPKILN_FIELDS(opkiln, order)
};

struct StepOrder {
  client::Caller caller;
  double timeout = 0;
  std::string toolchain;
  RemoteJob job;

  OPKILN_FIELDS(caller, timeout, toolchain, job)
};

struct StepResult {
  std::string record;
  std::string artifact;

  OPKILN_FIELDS(record, artifact)
};

std::string own_identity() {
  return cache::file_digest(client::installation().command()).value_or(cache::Digest{}).hex();
}

// Of the compilers on this machine at the paths that `toolchain` names.
std::string toolchain_identity(const Session& session, const Toolchain& toolchain) {
  const bool has_host_compiler = toolchain.cuda && !toolchain.cuda->host_compiler.empty();
  return toolchain.probe_again(session).hex() +
         (has_host_compiler
              ? system_toolchain(session, {toolchain.cuda->host_compiler}, {}).probed.hex()
              : "");
}

// A node needs no store, key or credential.
client::Caller caller_for_node(client::Caller caller) {
  std::erase_if(caller.environment, [](const auto& entry) {
    const std::string& name = entry.first;
    return name.starts_with("OPKILN_") || name.starts_with("AWS_") || name == "TMPDIR";
  });
  return caller;
}

// Slurm kills the largest process of a step that outgrows its memory, which is the compiler.
bool has_used_up_memory() {
  rusage usage{};
  getrusage(RUSAGE_CHILDREN, &usage);
  const auto granted = variable(client::current_environment(), "SLURM_MEM_PER_NODE");
  return granted && usage.ru_maxrss / 1024 > std::atol(granted->c_str()) * 3 / 4;
}

StepReply run_order(const StepOrder& order) {
  client::Caller caller = order.caller;
  caller.directory = "/";
  if (const auto folder = variable(client::current_environment(), "TMPDIR")) {
    caller.environment["TMPDIR"] = *folder;
  }
  Session session(caller, Purpose::serve);
  session.settings.compile_timeout = Seconds(order.timeout);
  session.access.warn = [](const std::string&) {};
  const ScratchDir scratch(caller);
  const ScratchDir inputs(caller);
  const Toolchain& toolchain = order.job.unit.toolchain;
  try {
    if (toolchain_identity(session, toolchain) != order.toolchain) {
      return {StepReply::unfit_node, toolchain.label + " is not the same as here"};
    }
  } catch (const Error&) {
    return {StepReply::unfit_node, toolchain.label + " does not run"};
  }
  const std::string& folder =
      order.job.unit.kind == UnitKind::image ? scratch.path() : inputs.path();
  const UnpackedJob opened(order.job, folder);
  CompileUnit unit = opened.unit();
  unit.toolchain.probed = unit.toolchain.probe_again(session);
  session.caller.environment = opened.environment(caller.environment);
  Built built = run_unit(session, unit, scratch);
  // nvcc's line tables name the folder, as they would name pip's.
  if (!unit.toolchain.cuda && contains(built.artifact, folder)) {
    built.uncacheable.add({"its object names the node's folder"});
  }
  if (!built.uncacheable.reason.empty()) {
    return {StepReply::failed, built.uncacheable.reason};
  }
  built.record.artifact_size = built.artifact.size();
  return {StepReply::done, pack(StepResult{encode_record(opened.senders_record(built.record)),
                                           std::move(built.artifact)})};
}

}  // namespace

Built run_on_slurm(const Session& session, const CompileUnit& unit, const ScratchDir& scratch) try {
  if (!unit.set.options.unaccounted.empty()) {
    throw RunLocally("it may read files that opkiln cannot tell");
  }
  const std::string toolchain = toolchain_identity(session, unit.toolchain);
  auto result = unpack<StepResult>(run_step(
      session, toolchain,
      pack(StepRequest{own_identity(), pack(StepOrder{caller_for_node(session.caller),
                                                      session.settings.compile_timeout.count(),
                                                      toolchain, RemoteJob::of(unit, scratch)})})));
  Built built{cache::decode_record(result.record), std::move(result.artifact)};
  built.record.fingerprint = unit.toolchain.fingerprint;
  const Verdict verdict = judge(session, built.record, Expectation::of(unit));
  if (!verdict.rank || !unit.toolchain.is_unchanged(session)) {
    const std::string why = verdict.rank ? "the compiler changed" : verdict.objection;
    session.access.warn(
        fmt::format("compiling {} again here, since the node's files differ: {}", unit.name, why));
    throw RunLocally(why);
  }
  if (!unit.output.empty()) {
    write_file(unit.output, std::exchange(built.artifact, {}));
  }
  if (!built.record.messages.empty()) {
    session.access.warn(built.record.messages);
  }
  return built;
} catch (const Error& error) {
  throw RunLocally(error.what());
}

StepReply answer_step(const std::string& request) try {
  const auto [opkiln, order] = unpack<StepRequest>(request);
  return opkiln == own_identity()
             ? run_order(unpack<StepOrder>(order))
             : StepReply{StepReply::unfit_node, "opkiln is not the same as here"};
} catch (const std::exception& error) {
  return {has_used_up_memory() ? StepReply::out_of_memory : StepReply::failed, error.what()};
}

}  // namespace opkiln::daemon
