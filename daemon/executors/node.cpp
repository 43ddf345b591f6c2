#include "daemon/executors/node.hpp"

#include <poll.h>
#include <sys/resource.h>

#include <array>

#include "cache/compression.hpp"
#include "daemon/executors/relocation.hpp"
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

bool has_lost_its_reader() {
  pollfd output{STDOUT_FILENO, 0, 0};
  return poll(&output, 1, 0) > 0;
}

NodeReply run_job(RemoteJob job) {
  client::Caller caller = job.caller;
  caller.directory = "/";
  if (const auto folder = variable(client::current_environment(), "TMPDIR")) {
    caller.environment["TMPDIR"] = *folder;
  }
  Session session(caller, Purpose::serve);
  session.settings.compile_timeout = Seconds(job.timeout);
  session.access.warn = [](const std::string&) {};
  session.is_abandoned = has_lost_its_reader;
  const ScratchDir scratch(caller);
  const ScratchDir inputs(caller);
  const std::optional<Relocation> relocation = Relocation::find(session, job);
  if (!relocation) {
    return {NodeReply::unfit_node,
            job.unit.toolchain.label + " is missing, or it or its -march=native differs from ours"};
  }
  const std::string& folder = job.unit.kind == UnitKind::image ? scratch.path() : inputs.path();
  const UnpackedJob opened(job, folder);
  CompileUnit unit = opened.unit();
  unit.toolchain.probed = unit.toolchain.probe_again(session);
  session.caller.environment = opened.environment(session.caller.environment);
  Built built = run_unit(session, unit, scratch);
  // nvcc's line tables name the folder, as they would name pip's.
  if (!unit.toolchain.cuda && contains(built.artifact, folder)) {
    built.uncacheable.add({"its object names the node's folder"});
  }
  if (!built.uncacheable.reason.empty()) {
    return {NodeReply::failed, built.uncacheable.reason};
  }
  relocation->restore(built.record, unit);
  built.record.artifact_size = built.artifact.size();
  return {NodeReply::done, pack(RemoteResult{encode_record(opened.senders_record(built.record)),
                                             std::move(built.artifact)})};
}

NodeReply answer_on_node(const std::string& request, std::uint64_t granted_bytes) try {
  const auto [opkiln, job] = unpack<RemoteRequest>(request);
  return opkiln == opkiln_identity() ? run_job(unpack<RemoteJob>(job))
                                     : NodeReply{NodeReply::unfit_node, "opkiln differs from ours"};
} catch (const std::exception& error) {
  return {has_used_most_of(granted_bytes) ? NodeReply::out_of_memory : NodeReply::failed,
          error.what()};
}

}  // namespace

int serve_request(std::uint64_t granted_bytes) {
  std::string request;
  std::array<char, 1 << 16> piece;
  while (const size_t size = std::fread(piece.data(), 1, piece.size(), stdin)) {
    request.append(piece.data(), size);
  }
  const NodeReply reply =
      answer_on_node(cache::decompress(request, k_remote_limit.bytes), granted_bytes);
  fmt::print("{}\n", pack(cache::compress(pack(reply))));
  return 0;
}

std::optional<NodeReply> decode_reply(std::string_view printed) try {
  const auto frame = unpack_head(printed, PackedTag::text);
  return unpack<NodeReply>(cache::decompress(printed.substr(0, frame), k_remote_limit.bytes));
} catch (const BadData&) {
  return std::nullopt;
}

}  // namespace opkiln::daemon
