// One artifact that a request needs: how to recognise a record of it, and how to build it.
#pragma once

#include "daemon/build/key.hpp"
#include "daemon/build/session.hpp"

namespace opkiln::daemon {

// Whether a record with the right key serves.
struct Verdict {
  std::optional<int> rank;
  std::string mismatch;
  int distance = 0;  // Among records that do not serve, the lowest explains the miss.

  static Verdict other_headers(std::string why) { return {std::nullopt, std::move(why), 1}; }
  static Verdict other_toolchain(std::string why) { return {std::nullopt, std::move(why), 2}; }
  static Verdict other_target(std::string why) { return {std::nullopt, std::move(why), 3}; }
};

// Why a build must not be stored.
struct UncacheableReason {
  std::string reason;  // Such as "util.h uses __TIME__"; empty if it may be stored.
  // An input changed during the build, so it serves nobody who asked later.
  bool has_input_changed = false;

  void mark_input_changed(const std::string& what) {
    *this = {what + " while it was compiled", true};
  }
  void add(const UncacheableReason& other) {
    *this = has_input_changed || other.reason.empty() ? *this : other;
  }
};

struct Built {
  cache::Record record;
  std::string artifact;
  UncacheableReason uncacheable;
};

struct BuildRequest {
  RequestKey key;
  std::string op;
  std::string kind;
  std::string variant;
  std::string target;

  // What else, beside the caller's environment, can make a build of this key fail: its folders.
  std::string failure_key;
  std::uint64_t expected_memory = std::uint64_t{300} << 20;
  std::string memory_family;      // If set, what earlier builds of it took replaces that guess.
  bool is_loaded = false;         // By the caller, who therefore gets it as a file.
  bool is_copied = false;         // By the caller, who therefore gets a large one as a file.
  bool caller_has_copy = false;   // The caller has a copy, and asks only whether it still counts.
  bool may_run_remotely = false;  // It takes long enough to send to the executor.
  int cores = 1;                  // That it then needs.
  bool is_withheld = false;       // From the team store.

  std::function<Verdict(const cache::Record&)> judge;
  // Runs after a miss and before `build` is given a core, so it may wait for other requests.
  std::function<void(const Session&)> prepare = [](const Session&) {};
  // It has been given a core, so it must not wait for another BuildRequest. Its session lasts for
  // as long as anyone waits for it.
  std::function<Built(const Session&)> build;
  // The user's headers as they are now. Requests share a build only if they agree in these.
  std::function<std::string()> present_inputs = [] { return ""; };
  // Makes the key again after the build, if it covers files that flags name.
  std::function<RequestKey()> remake_key;

  Verdict verdict_on(const Session& session, const cache::Record& record) const {
    const Words& refused = session.reply.refused;
    return !refused.empty() && std::ranges::count(refused, record.artifact.hex()) > 0
               ? Verdict{.mismatch = "the build by " + record.toolchain + " does not load here"}
               : judge(record);
  }

  // Fills in the record's key, its names, its artifact's digest and the time.
  void complete(Built& built, std::uint64_t compile_ms) const;

  std::string description() const {
    return op + (variant.empty() ? "" : " " + variant) + (target.empty() ? "" : " for " + target);
  }
};

}  // namespace opkiln::daemon
