#include "daemon/cli/prewarm.hpp"

#include <algorithm>
#include <charconv>

#include "base/error.hpp"
#include "base/file_stamps.hpp"
#include "client/runtime/gpus.hpp"
#include "daemon/cli/lazy_steps.hpp"
#include "daemon/cli/prewarm_report.hpp"
#include "daemon/executors/executors.hpp"
#include "daemon/prewarm/recording.hpp"
#include "daemon/prewarm/relocation.hpp"
#include "daemon/prewarm/schedule.hpp"
#include "daemon/recipes/jit/usage.hpp"
#include "daemon/recipes/op/description.hpp"

namespace opkiln::daemon {
namespace {

std::vector<ListEntry> named_ops(const Invocation& invocation, const Session& session) {
  ListedOp op{
      .spec = {.include_dirs = invocation.all("--include"), .flags = invocation.all("--flag")},
      .directory = invocation.caller.directory,
      .kernels = invocation.all("--kernel")};
  for (const std::string& define : invocation.all("--define")) {
    const size_t equals = define.find('=');
    op.spec.defines[define.substr(0, equals)] =
        equals == std::string::npos ? "1" : define.substr(equals + 1);
  }
  if (invocation.has("--file") && !invocation.has("OP")) {
    for (const std::string option : {"--define", "--include", "--flag", "--kernel"}) {
      if (invocation.has(option)) {
        throw UsageError(option + " is for an op on the command line. A list has its own.");
      }
    }
    return {};
  }
  std::vector<ListEntry> entries;
  for (const std::string& name : invocation.has("OP") ? invocation.all("OP") : built_in_ops()) {
    op.spec.op = name;
    const std::string last_load = last_load_path(session, name);
    const bool is_extension = session.purpose == Purpose::explain && names_built_in(op.spec) &&
                              std::ranges::count(built_in_ops(), name) == 0 &&
                              file_stamp(last_load);
    append(entries, is_extension ? read_list(last_load) : std::vector<ListEntry>{{op}});
  }
  return entries;
}

Targets local_gpus() {
  Targets targets;
  const client::GpuReport present = client::list_gpus();
  for (const client::GpuInfo& gpu : present.gpus) {
    targets.archs.push_back({.capability = gpu.capability});
    targets.drivers = {present.driver};
  }
  return targets;
}

// The command line overrides a list, and this machine fills in what neither names.
void settle_targets(const Invocation& invocation, const Session& session,
                    std::vector<ListEntry>& entries) try {
  Targets named;
  named.add_archs(invocation.all("--arch"));
  named.add_drivers(invocation.all("--cuda"));
  named.add_cpus(invocation.all("--cpu"));
  Targets local = local_gpus();
  const auto listed = variable(session.caller.environment, "TORCH_CUDA_ARCH_LIST");
  if (named.archs.empty() && local.archs.empty() && listed && *listed != "native") {
    local.add_archs({*listed});
  }
  for (ListEntry& entry : entries) {
    // An extension is for the GPUs that it was recorded with, whatever this machine has.
    const bool is_op = std::holds_alternative<ListedOp>(entry.what);
    entry.targets = named.or_else(entry.targets).or_else(is_op ? local : Targets());
    if (entry.targets.cpus.empty()) {
      entry.targets.cpus = {cpu_target(session.caller.cpu, session.settings.cpu)};
    }
  }
  if (!named.drivers.empty() && local.archs.empty() &&
      std::ranges::all_of(entries, [](auto& entry) { return entry.targets.archs.empty(); })) {
    fail("--cuda needs --arch, since this machine has no GPU.");
  }
} catch (const Error& error) {
  throw UsageError(error.what());
}

std::vector<ListEntry> wanted_entries(const Invocation& invocation, const Session& session) {
  std::vector<ListEntry> entries = named_ops(invocation, session);
  for (const std::string& file : invocation.all("--file")) {
    for (ListEntry& entry : read_list(absolute(file, invocation.caller.directory))) {
      relocate(entries.emplace_back(std::move(entry)), invocation.caller);
    }
  }
  if (entries.empty()) {
    fail("{} lists nothing. Add an [[op]] with a name.", invocation.last("--file"));
  }
  settle_targets(invocation, session, entries);
  return entries;
}

Shard wanted_shard(const Invocation& invocation, const Session& session) {
  const bool is_named = invocation.has("--shard");
  const std::optional<Shard> shard = parse_shard(
      is_named ? invocation.last("--shard") : scheduler_rank(session.caller.environment));
  if (is_named && !shard) {
    throw UsageError(
        fmt::format("--shard is '{}', but must be I/N with I from 0 to N-1, as in 0/3.",
                    invocation.last("--shard")));
  }
  if (!shard || shard->count == 1 || session.purpose != Purpose::prewarm ||
      session.settings.no_compile) {
    return {};
  }
  if (session.settings.remote.empty() || session.settings.signing_key.empty()) {
    const std::string needs = "sharing the work takes OPKILN_REMOTE and OPKILN_SIGNING_KEY";
    if (is_named) {
      throw UsageError(needs + ". Set both, or leave --shard out.");
    }
    if (shard->index == 0) {
      session.access.warn(needs + ", so each node builds whatever it cannot fetch");
    }
    return {};
  }
  return *shard;
}

Schedule wanted_schedule(const Invocation& invocation, const Session& session) {
  Schedule schedule{.shard = wanted_shard(invocation, session)};
  if (invocation.has("--wait")) {
    const std::string text = invocation.last("--wait");
    double seconds = -1;
    const char* end = std::from_chars(text.data(), text.data() + text.size(), seconds).ptr;
    if (*end != 0 || !(seconds >= 0)) {
      throw UsageError(fmt::format("--wait is '{}', but must be a number of seconds.", text));
    }
    schedule.timeout = Seconds(seconds);
  }
  return schedule;
}

// A full or read-only store only warns a load, but it breaks prewarm's promise.
void confirm_stored(cache::Cache& cache, const Session& session, PrewarmReport& report) {
  for (const TaskResult& result : report.successes()) {
    const auto kept =
        cache.records_of_key(session.access, result.record->key, cache::Lookup::local);
    if (std::ranges::count(kept, result.record->id(), &cache::Record::id) == 0) {
      report.add({result.name, TaskResult::failed,
                  fmt::format("the cache {} could not keep it: check the disk and OPKILN_MAX_SIZE",
                              session.settings.cache_dir)});
    }
  }
}

// A run that finds everything in the local store would not otherwise look at the folder first.
void check_team_settings(const Session& session) {
  if (session.settings.remote.empty()) {
    return;
  }
  const cache::Remote remote = cache::Remote::of(session.access);
  if (remote.kind == cache::Remote::Kind::folder && session.purpose == Purpose::prewarm &&
      publishes(session.access)) {
    try {
      const auto folder =
          cache::ObjectStore::open(remote, cache::RetryPolicy::of(session.access, 1, 1));
      if (folder->get("v1/keys/none", 0); !folder->remark().text.empty()) {
        folder->replace("v1/probe", std::string());
        session.access.warn(fmt::format("made the folder {} for OPKILN_REMOTE", remote.root));
      }
    } catch (const cache::RemoteFault&) {
      // Each lookup and upload says so.
    }
  }
}

// Works in this process, not the daemon: under a scheduler nothing may be left to do on return.
int obtain_all(const Invocation& invocation, Purpose purpose) {
  Session session(invocation.caller, purpose);
  Schedule schedule = wanted_schedule(invocation, session);
  const std::vector<ListEntry> entries = wanted_entries(invocation, session);
  PrewarmReport report(session, invocation.has("--json"));
  schedule.finished = [&](const TaskResult& result, size_t total) { report.add(result, total); };
  schedule.note = session.access.warn = [&](const std::string& text) { report.note(text); };
  check_team_settings(session);
  prewarm_packages(session, entries, report);

  Builder builder(session.settings.cache_dir, [](const std::string&) {});
  std::vector<Batch> batches = plan_batches(builder, session, entries);
  if (purpose != Purpose::explain && !batches.empty() && batches.front().follow_ups &&
      std::ranges::all_of(entries, [](auto& entry) { return entry.targets.archs.empty(); })) {
    report.note("there is no GPU here and no --arch, so GPU kernels are left out");
  }
  run_batches(session, schedule, std::move(batches));
  if (purpose == Purpose::prewarm) {
    const Words failures = builder.cache().finish_uploads(session.access);
    for (const std::string& failure : failures) {
      report.add({"upload", TaskResult::failed, failure});
    }
    if (failures.empty()) {
      confirm_stored(builder.cache(), session, report);
    }
    report.add_published(builder.cache().uploader().published());
    if (report.count(TaskResult::built) > 0 && !session.settings.remote.empty() &&
        !publishes(session.access)) {
      report.note("what was built is not published, since OPKILN_SIGNING_KEY is not set");
    }
  }
  builder.cache().flush();
  return report.finish();
}

int show_jit_misses(const Invocation& invocation) {
  const std::string misses = latest_jit_misses(client::read_settings(invocation.caller).cache_dir);
  fmt::print("{}", misses.empty() ? "No JIT has had a miss on this machine lately.\n" : misses);
  return misses.empty() ? 0 : 1;
}

std::vector<Option> with_shared_options(const std::vector<Option>& options) {
  return options +
         std::vector<Option>{
             {"--arch", Option::values, "GPU architectures, such as \"8.0;9.0a\""},
             {"--cuda", Option::values, "CUDA versions of the drivers that must load the code"},
             {"--cpu", Option::values, "CPU targets, such as x86-64-v3"},
             {"--define", Option::values, "NAME=VALUE, as in load_op's defines"},
             {"--include", Option::values, "A folder, as in load_op's include_dirs"},
             {"--flag", Option::values, "A compiler flag, as in load_op's flags: --flag=-O3"},
             {"--kernel", Option::values,
              "A template instantiation to build, such as 'fill<float, 4>'"},
             k_json_option};
}

}  // namespace

std::set<cache::Digest> records_for_lists(const Invocation& invocation) {
  const Session session(invocation.caller, Purpose::check);
  std::set<cache::Digest> ids;
  std::string missing;
  const auto note = [&](const TaskResult& result, size_t) {
    if (result.record) {
      ids.insert(result.record->id());
    } else {
      missing = fmt::format("{} is missing ({})", result.name, result.detail);
    }
  };
  Builder builder(session.settings.cache_dir, [](const std::string&) {});
  run_batches(session, {.finished = note, .note = session.access.warn},
              plan_batches(builder, session, wanted_entries(invocation, session)));
  if (!missing.empty()) {
    fail("{}. Run `opkiln prewarm --file` with that list first.", missing);
  }
  return ids;
}

std::vector<Subcommand> prewarm_commands() {
  return {{"prewarm", "Fill the cache with ops and extensions before a job needs them",
           "opkiln prewarm\nopkiln prewarm fused_optim --arch 9.0\n"
           "opkiln prewarm --file ops.toml --check\nsrun --ntasks-per-node=1 opkiln prewarm",
           with_shared_options(
               {{"OP", Option::values,
                 "Built-in ops, or paths of your own; by default all built-in ops"},
                {"--file", Option::values, "A list of ops, such as one that OPKILN_RECORD wrote"},
                {"--shard", Option::value,
                 "I/N: do part I of N, counted from 0; by default the task's rank"},
                {"--wait", Option::value,
                 "Seconds to wait for another shard before taking over its work (300)"},
                {"--check", Option::flag, "Only report what is missing"}}),
           [](const Invocation& invocation) {
             return obtain_all(invocation,
                               invocation.has("--check") ? Purpose::check : Purpose::prewarm);
           }},
          {"explain",
           "Say what a load or an install would compile, and what differs from the nearest build",
           "opkiln explain causal-conv1d\nopkiln explain causal-conv1d --timeline build.html\n"
           "opkiln explain cpu_adam\nopkiln explain --jits\n"
           "opkiln explain scale.cpp --define N=4\nopkiln explain my_torch_extension",
           with_shared_options(
               {{"OP", Option::value,
                 "A package, a built-in, a path, or a torch extension that was loaded"},
                {"--file", Option::values, "A list of ops and extensions, as for prewarm"},
                {"--timeline", Option::value,
                 "Only draw a package's last build, as a page in that HTML file"},
                {"--jits", Option::flag, "Only say why the JITs' latest compiles were misses"}}),
           [](const Invocation& invocation) {
             if (invocation.has("--jits")) {
               return show_jit_misses(invocation);
             }
             if (invocation.has("--timeline")) {
               throw UsageError("--timeline needs opkiln's Python package");
             }
             if (!invocation.has("OP") && !invocation.has("--file")) {
               throw UsageError("OP is required, or --file");
             }
             return obtain_all(invocation, Purpose::explain);
           }}};
}

}  // namespace opkiln::daemon
