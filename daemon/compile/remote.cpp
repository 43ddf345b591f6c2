#include "daemon/compile/remote.hpp"

#include <filesystem>
#include <set>

#include "client/protocol/folders.hpp"
#include "client/protocol/installation.hpp"
#include "client/protocol/limits.hpp"
#include "daemon/compile/judge.hpp"
#include "daemon/compile/tools.hpp"
#include "daemon/inputs/include_walk.hpp"
#include "daemon/toolchain/cuda/nvcc_host.hpp"

namespace opkiln::daemon {
namespace {

void add_scratch_files(RemoteJob& job, const ScratchDir& scratch) {
  job.base = scratch.path();
  for (const auto& entry : std::filesystem::recursive_directory_iterator(scratch.path())) {
    if (entry.is_regular_file()) {
      job.files[entry.path()] = client::read_source(entry.path());
    }
  }
}

// Follows every include, whichever way its conditionals go. Folders matter too, since a record
// tells a folder that is absent from one that lacks a header.
void add_reachable_files(RemoteJob& job) {
  const CompileUnit& unit = job.unit;
  const Roots roots = unit.all_roots();
  std::set<std::string> toolchains;
  for (const Root& root : roots) {
    toolchains.insert(root.role == Root::toolchain ? real_path(root.path) : "/");
  }
  // An extension lists CUDA's among its own.
  for (const BuiltInFolder& folder : job.built_in_folders) {
    toolchains.insert(folder.real.empty() ? "/" : folder.real);
  }
  std::set<std::string> places{unit.directory.empty() ? "/" : unit.directory};
  for (const Root& root : roots) {
    if (root.role != Root::toolchain && root.role != Root::source &&
        toolchains.contains(real_path(root.path))) {
      job.aliases[root.path] = real_path(root.path);
    } else if (root.role != Root::toolchain) {
      places.insert(root.path);
    }
  }
  IncludeWalk walk(roots);
  walk.walk(unit.set.sources + implied_includes(unit), unit.set.options.defines);
  for (const Input& input : walk.inputs()) {
    const RootedPath& place = input.place;
    if (place.root == RootedPath::k_absolute || roots[place.root].role == Root::toolchain ||
        job.aliases.contains(roots[place.root].path)) {
      continue;
    }
    if (input.state == Input::file) {
      job.files[place.path(roots)] = client::read_source(place.path(roots));
    } else {
      places.insert(place.path(roots));
    }
  }
  const std::string& text = unit.set.sources[0].text;
  if (unit.kind == UnitKind::command ||
      cache::file_digest(unit.source_path()) == cache::Digest::of(text)) {
    job.files[unit.source_path()] = text;
  }
  std::set<std::string> folders;
  for (const std::string& place : places) {
    folders.insert(client::nearest_existing(place));
  }
  std::ranges::copy_if(folders, std::back_inserter(job.folders),
                       [](auto& path) { return folder_stamp(path).has_value(); });
}

// The flags that ask for the CPU which the compiler runs on, however they are passed to it.
Words native_cpu_flags(const Session& session, const CompileUnit& unit) {
  const bool is_cuda = unit.toolchain.cuda.has_value();
  const Words flags =
      is_cuda ? with_nvcc_flags(session.caller.environment, unit.flags) : unit.flags;
  std::string text = join(flags, " ") + " ";
  Words native;
  for (const char* flag : {"-march=native", "-mcpu=native", "-mtune=native"}) {
    append(native, Words(contains(text, flag) ? 1 : 0, flag));
    replace_all(text, flag, "");
  }
  if (is_cuda && (contains(text, "=native ") || contains(text, " native "))) {
    throw RunLocally("it is for the GPUs of this machine");
  }
  return native;
}

RemoteJob make_job(const Session& session, const CompileUnit& unit, const ScratchDir& scratch) {
  RemoteJob job{session.caller, session.settings.compile_timeout.count(),
                toolchain_identity(session, unit), unit};
  // Any other may hold a secret.
  std::erase_if(job.caller.environment,
                [](auto& each) { return !is_read_by_compilers(each.first); });
  job.caller.address_space = 0;
  job.unit.output.clear();
  job.host_compiler_digest =
      cache::file_digest(host_compiler_of(unit.toolchain)).value_or(cache::Digest{}).hex();
  job.built_in_folders = built_in_folders(session, unit.toolchain);
  unit.kind == UnitKind::image ? add_scratch_files(job, scratch) : add_reachable_files(job);
  return job;
}

// They become a depfile, and make stops at a prerequisite that is not there.
void require_listed_headers(const CompileUnit& unit, const cache::Record& record) {
  for (const std::string& header : split(cache::details_of<Transcript>(record).headers, "\n")) {
    if (!is_present(absolute(header, unit.directory))) {
      throw RunLocally(fmt::format("the node read {}, which is not here", header));
    }
  }
}

}  // namespace

std::string opkiln_identity() {
  return cache::file_digest(client::installation().command()).value_or(cache::Digest{}).hex();
}

std::string toolchain_identity(const Session& session, const CompileUnit& unit) {
  const Toolchain& toolchain = unit.toolchain;
  const Words native = native_cpu_flags(session, unit);
  std::string identity = toolchain.probe_again(session).hex();
  const auto add = [&](const Toolchain& host) {
    identity += host.probed.hex() + join(host.cpu_features, " ");
  };
  if (toolchain.cuda && !toolchain.cuda->host_compiler.empty()) {
    add(system_toolchain(session, {toolchain.cuda->host_compiler}, native));
  } else if (!toolchain.cuda && !native.empty()) {
    add(system_toolchain(session, toolchain.command, native, toolchain.language));
  }
  return identity;
}

std::string host_compiler_of(const Toolchain& toolchain) {
  return toolchain.cuda ? toolchain.cuda->host_compiler : toolchain.command.at(0);
}

std::vector<BuiltInFolder> built_in_folders(const Session& session, const Toolchain& toolchain) {
  const std::string host = host_compiler_of(toolchain);
  const auto is_built_in = [](const Root& root) { return root.role == Root::toolchain; };
  const Roots of_host = !toolchain.cuda ? filtered(toolchain.roots, is_built_in)
                        : host.empty()  ? Roots{}
                                        : system_toolchain(session, {host}, {}).roots;
  const Words of_cuda = toolchain.cuda ? toolchain.cuda->toolchain.include_dirs : Words{};
  return transformed(of_cuda + transformed(of_host, &Root::path),
                     [](auto& path) { return BuiltInFolder{path, real_path(path)}; });
}

Built run_remotely(const Session& session, const CompileUnit& unit, const ScratchDir& scratch) try {
  if (!unit.set.options.unaccounted.empty()) {
    throw RunLocally("opkiln cannot tell which files it reads");
  }
  const RemoteJob job = make_job(session, unit, scratch);
  auto result = unpack<RemoteResult>(
      session.executor->run(session, session.remote_resources.value(), job.toolchain,
                            pack(RemoteRequest{opkiln_identity(), pack(job)})));
  Built built{cache::decode_record(result.record), std::move(result.artifact)};
  built.record.fingerprint = unit.toolchain.fingerprint;
  const Verdict verdict = judge(session, built.record, Expectation::of(unit));
  if (!verdict.rank || !unit.toolchain.is_unchanged(session)) {
    const std::string why = verdict.rank ? "the compiler changed" : verdict.mismatch;
    session.access.warn(
        fmt::format("compiling {} again here, since the node's files differ: {}", unit.name, why));
    throw RunLocally(why);
  }
  if (unit.kind == UnitKind::command) {
    require_listed_headers(unit, built.record);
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

}  // namespace opkiln::daemon
