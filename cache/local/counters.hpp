#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>

namespace opkiln::cache {

enum class Counter {
  compiles,
  local_hits,
  remote_hits,
  compile_ms,
  saved_ms,
  evictions,
  damaged,
  store_errors,
  remote_errors,
  remote_rejected,
  uploads,
  upload_errors,
};

struct CounterInfo {
  std::string_view name;  // In the store and in `opkiln stats`, so it never changes.
  std::string_view help;
};

// In the order of Counter.
inline constexpr auto k_counters = std::to_array<CounterInfo>({
    {"compiles", "Compiles"},
    {"local_hits", "Hits in the local or base cache"},
    {"remote_hits", "Hits in the remote cache"},
    {"compile_ms", "Time spent compiling"},
    {"saved_ms", "Compile time saved by hits"},
    {"evictions", "Records evicted"},
    {"damaged", "Damaged records and databases dropped"},
    {"store_errors", "Failed reads and writes of the local or base cache"},
    {"remote_errors", "Failed lookups in the remote cache"},
    {"remote_rejected", "Untrusted or damaged entries in the remote cache"},
    {"uploads", "Records published"},
    {"upload_errors", "Failed uploads"},
});

struct JitCounters {
  std::int64_t hits = 0;
  std::int64_t compiles = 0;
  std::int64_t saved_ms = 0;

  bool operator==(const JitCounters&) const = default;
};

// By their names in the store and in `opkiln stats`.
inline constexpr std::pair<std::string_view, std::int64_t JitCounters::*> k_jit_counters[] = {
    {"hits", &JitCounters::hits},
    {"compiles", &JitCounters::compiles},
    {"saved_ms", &JitCounters::saved_ms}};

struct Counters {
  std::array<std::int64_t, k_counters.size()> values{};
  std::map<std::string, JitCounters> of_jits;

  std::int64_t& operator[](Counter counter) { return values[static_cast<std::size_t>(counter)]; }
  std::int64_t operator[](Counter counter) const {
    return values[static_cast<std::size_t>(counter)];
  }
  void add(const Counters& other) {
    for (std::size_t index = 0; index < values.size(); ++index) {
      values[index] += other.values[index];
    }
    for (const auto& [jit, amounts] : other.of_jits) {
      for (const auto& [name, counter] : k_jit_counters) {
        of_jits[jit].*counter += amounts.*counter;
      }
    }
  }
  bool operator==(const Counters&) const = default;
};

}  // namespace opkiln::cache
