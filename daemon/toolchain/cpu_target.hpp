// Which CPU host code is built for, and where it may then run.
#pragma once

#include "cache/record.hpp"
#include "client/protocol/caller.hpp"

namespace opkiln::daemon {

struct CpuTarget {
  std::string name;  // "x86-64-v3"
  client::Cpu cpu;   // The detected one, or just what the level promises if that was named.
};

// Throws Error for an unknown name.
CpuTarget named_cpu_target(const std::string& name);

// `chosen` if there is one, which the CPU must be able to run; else the best level that it has.
CpuTarget cpu_target(const client::Cpu& cpu, const std::string& chosen);

// Whether the flag asks for the CPU that the compiler runs on.
bool is_native(std::string_view flag);

// Flags that select the level's features, also in compilers that predate the levels' names.
Words level_flags(const CpuTarget& target);

// -m flags for what the CPU has beyond its level, which is what -march=native adds.
Words extra_feature_flags(const CpuTarget& target);

// The features that a compiler may use when it defines these macros. Sorted.
Words features_of_macros(const Words& macros);

// What of `requirements` a machine lacks, as "needs avx512f"; empty if nothing.
std::string unmet_requirement(const cache::Requirements& requirements, const client::Cpu& cpu,
                              int glibc);

}  // namespace opkiln::daemon
