#include "daemon/extension/extension.hpp"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <set>
#include <thread>

#include "client/text.hpp"
#include "daemon/build/miss.hpp"
#include "daemon/extension/object.hpp"
#include "daemon/files.hpp"
#include "daemon/host/libraries.hpp"
#include "daemon/host/text_compile.hpp"
#include "daemon/op/host_library.hpp"

namespace opkiln::daemon {
namespace {

// After a failure no further source is begun, and the first source's error is thrown.
std::vector<Obtained> obtain_objects(const ExtensionJob& job) {
  const size_t count = job.plan.units.size();
  std::vector<Obtained> objects(count);
  std::vector<std::exception_ptr> errors(count);
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t index = next++; index < count; index = next++) {
      try {
        objects[index] = obtain_object(job, job.plan.units[index]);
      } catch (const std::exception&) {
        errors[index] = std::current_exception();
        next = count;
      }
    }
  };
  std::vector<std::jthread> threads(std::min<size_t>(count, job_limit(job.session.caller)));
  std::ranges::generate(threads, [&] { return std::jthread(work); });
  threads.clear();
  for (const std::exception_ptr& error : errors) {
    if (error) {
      std::rethrow_exception(error);
    }
  }
  return objects;
}

// Those of all objects, so that a warm load looks at no object. A header that changed between two
// compiles is there twice, and so the record never serves.
std::string merged_inputs(const ExtensionJob& job, const std::vector<Obtained>& objects) {
  std::vector<Input> merged = system_library_inputs(job.plan.link, *job.tools.cxx.host);
  for (size_t index = 0; index < objects.size(); ++index) {
    const ExtensionUnit& unit = job.plan.units[index];
    std::vector<std::uint16_t> numbers = unit.root_numbers;
    std::ranges::copy(job.tools.compiler_of(unit).root_numbers, std::back_inserter(numbers));
    for (Input& input : decode_inputs(objects[index].entry.record->inputs)) {
      if (input.place.root != Place::k_absolute) {
        input.place.root = numbers.at(input.place.root);
      }
      merged.push_back(std::move(input));
    }
  }
  const auto whole = [](const Input& input) {
    return std::tie(input.place, input.state, input.digest);
  };
  std::ranges::sort(merged, {}, whole);
  merged.erase(std::ranges::unique(merged, {}, whole).begin(), merged.end());
  return encode_inputs(merged);
}

// NVIDIA's wheels have their libraries only under versioned names.
Words link_flags(const ExtensionJob& job) {
  const Words& folders = job.tools.cuda_library_dirs;
  Words flags = job.plan.spec.ldflags;
  if (job.tools.nvcc && find_library("cudart", job.plan.library_dirs + folders).empty()) {
    std::ranges::replace(flags, std::string("-lcudart"),
                         fmt::format("-l:libcudart.so.{}{}", job.tools.nvcc->version / 1000,
                                     job.tools.nvcc->version / 1000 == 11 ? ".0" : ""));
  }
  for (const std::string& folder : folders) {
    flags.push_back("-L" + folder);
  }
  return flags;
}

Built link_objects(const ExtensionJob& job, const std::vector<Obtained>& objects) {
  const ScratchDir scratch(job.session.caller);
  const client::ExtensionSpec& spec = job.plan.spec;
  Built built;
  Words paths;
  for (const Obtained& object : objects) {
    paths.push_back(scratch / fmt::format("{}-{}.o", paths.size(), object.entry.record->variant));
    write_file(paths.back(), object.entry.artifact);
    built.unrepeatable = std::max(built.unrepeatable, object.unrepeatable);
  }
  Command command = scratch_command(job.session, job.tools.cxx.host->command, scratch,
                                    paths + link_flags(job) + Words{"-o", scratch / "linked"});
  command.directory = access(spec.directory.c_str(), X_OK) == 0 ? spec.directory : scratch.path();
  check_compiled(run(command), "link " + spec.name);
  built.artifact = read_file(scratch / "linked");
  built.record = {.fingerprint = job.tools.fingerprint,
                  .requirements = {.cpu_architecture = job.plan.target.cpu.architecture,
                                   .cpu_features = features_of_macros(job.tools.cxx.host->macros),
                                   .glibc = glibc_needed_by(built.artifact)},
                  .toolchain = job.tools.label,
                  .inputs = merged_inputs(job, objects)};
  return built;
}

// Without tools any trusted build will do, and only the headers that come with torch and the
// sources are looked at.
Verdict judge_library(const Session& session, const ExtensionPlan& plan,
                      const std::optional<ExtensionTools>& tools, const cache::Record& record) {
  const std::string unmet =
      unmet_requirement(record.requirements, session.caller.cpu, session.caller.glibc);
  if (!unmet.empty() && !session.wants_exact_target()) {
    return Verdict::other_target("the build in the cache " + unmet);
  }
  if (tools && record.fingerprint != tools->fingerprint) {
    return toolchain_differs(tools->label, record);
  }
  return Verdict::serves_unless(first_change(record.inputs, tools ? tools->all_roots : plan.roots));
}

}  // namespace

Obtained obtain_extension(Builder& builder, const Session& session,
                          const client::ExtensionSpec& spec, const CpuTarget& target) {
  const ExtensionPlan plan(spec, session.caller, target);
  std::optional<ExtensionTools> tools;
  std::string why_no_tools;
  try {
    if (!session.settings.no_compile) {
      tools.emplace(session, plan);
    }
  } catch (const client::Error& error) {
    why_no_tools = error.what();
  }
  Need need{.key = plan.library_key(),
            .op = spec.name,
            .kind = "extension",
            .circumstances = client::join(plan.library_dirs, ":"),
            .judge = [&](auto& record) { return judge_library(session, plan, tools, record); }};
  if (auto hit = builder.find_before_building(session, need)) {
    return {std::move(*hit)};
  }
  if (!tools) {
    client::fail("cannot build {}: {}", spec.name, why_no_tools);
  }
  const ExtensionJob job{builder, session, plan, *tools};
  const std::vector<Obtained> objects = obtain_objects(job);
  need.build = [&] { return link_objects(job, objects); };
  need.remake_key = [&] { return plan.library_key(); };
  Obtained library = builder.obtain(session, need);
  require_runnable(session, spec.name, *library.entry.record);
  return library;
}

}  // namespace opkiln::daemon
