#include "daemon/compile/judge.hpp"

#include <utility>

namespace opkiln::daemon {
namespace {

// Below that of any record whose libraries are all there.
constexpr int k_may_not_load_rank = -1000;

// Prewarm builds for other machines than this one. A build by the caller's own toolchain would need
// the same C++ runtime again, and the dynamic loader says best what is wrong with that.
std::string why_it_cannot_run(const Session& session, const cache::Requirements& needs,
                              bool is_own) {
  if (needs.cpu_architecture.empty() || session.wants_exact_target()) {
    return "";
  }
  const std::string unmet = unmet_requirement(needs, session.caller.cpu, session.caller.glibc);
  return unmet.empty() && !is_own ? unmet_cxx_version(session.caller, needs.libraries) : unmet;
}

// A load can try its luck, but prewarm promises that the job will load.
std::string why_it_may_not_load(const Session& session, const cache::Record& record,
                                const LibraryHints& hints, bool is_own) {
  const cache::Requirements& needs = record.requirements;
  if (needs.cpu_architecture != session.caller.cpu.architecture ||
      record.compiler == cache::Compiler::embedded || (is_own && !session.wants_exact_target())) {
    return "";
  }
  const std::string missing = missing_library(session.caller, needs.libraries, hints);
  return missing.empty() && !is_own ? unmet_cxx_version(session.caller, needs.libraries) : missing;
}

std::optional<std::string> change_in_link(const cache::Record& record, const Roots& roots) {
  const auto is_users = [](const Root& root) { return root.role != Root::toolchain; };
  if (record.version > 1 &&
      std::cmp_not_equal(std::ranges::count_if(roots, is_users), record.link_folders) &&
      record.compiler != cache::Compiler::embedded) {
    return "it was linked with another number of library folders";
  }
  return first_change(record.link_inputs, roots);
}

// A machine with no compiler cannot check this, as it cannot check the system's headers.
std::optional<std::string> change_in_preprocessed(const Session& session,
                                                  const cache::Record& record,
                                                  const Expectation& expected) try {
  const std::vector<cache::Digest>& digests = record.preprocessed;
  if (!expected.fingerprint ||
      std::ranges::count(digests, cache::Digest{}) == std::ssize(digests)) {
    return std::nullopt;
  }
  const std::vector<CompileUnit> units = expected.units();
  for (size_t index = 0; index < digests.size(); ++index) {
    if (digests[index] != cache::Digest{} &&
        digests[index] != preprocessed_digest(session, units.at(index))) {
      return units[index].set.sources[0].place.name + " preprocesses to another text";
    }
  }
  return std::nullopt;
} catch (const CompileError&) {
  return "it no longer preprocesses";
}

}  // namespace

Expectation Expectation::of(const CompileUnit& unit) {
  return {.fingerprint = unit.toolchain.fingerprint,
          .label = unit.toolchain.label,
          .roots = unit.all_roots(),
          .units = [&unit] { return std::vector{unit}; }};
}

Verdict judge(const Session& session, const cache::Record& record, const Expectation& expected) {
  const std::string unmet =
      why_it_cannot_run(session, record.requirements, expected.fingerprint.has_value());
  if (!unmet.empty()) {
    return Verdict::other_target(fmt::format(
        "the build {} {}", record.target.empty() ? "in the cache" : "for " + record.target, unmet));
  }
  if (!expected.other_target.empty()) {
    return Verdict::other_target(expected.other_target);
  }
  // Version 1 told the builds of opkiln-worker apart, though all had one Clang.
  const bool is_same_clang = record.version == 1 && record.compiler == cache::Compiler::embedded;
  if (expected.fingerprint && record.fingerprint != expected.fingerprint && !is_same_clang) {
    return Verdict::other_toolchain(
        expected.label == record.toolchain
            ? fmt::format("the files or variables of {} changed", expected.label)
            : fmt::format("{}, was {}", expected.label, record.toolchain));
  }
  auto change = first_change(record.inputs, expected.roots);
  change = change ? change : change_in_link(record, expected.link_roots);
  change = change ? change : change_in_preprocessed(session, record, expected);
  change = change || record.version > 1 ? change : why_version_1_may_be_stale(record, expected);
  if (change) {
    return Verdict::other_headers(*change);
  }
  const std::string obstacle = why_it_may_not_load(session, record, expected.library_hints,
                                                   expected.fingerprint.has_value());
  if (!obstacle.empty() && session.wants_exact_target()) {
    return {.mismatch = fmt::format("the build by {} {}", record.toolchain, obstacle)};
  }
  return {expected.rank + (obstacle.empty() ? 0 : k_may_not_load_rank)};
}

void require_runnable(const Session& session, const cache::Record& record,
                      const LibraryHints& hints) {
  if (const std::string obstacle = why_it_may_not_load(session, record, hints, true);
      !obstacle.empty()) {
    fail("{} would not load: it {}. Add its folder to LD_LIBRARY_PATH, as the job must.", record.op,
         obstacle);
  }
  const std::string unmet = why_it_cannot_run(session, record.requirements, true);
  if (session.purpose == Purpose::serve && !unmet.empty()) {
    fail(
        "{} was built with flags for another CPU: it {}, and would crash here. Remove its -m "
        "flags.",
        record.op, unmet);
  }
}

}  // namespace opkiln::daemon
