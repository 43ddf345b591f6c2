// The CPU features that compiled code can depend on.
#pragma once

#include <span>

#include "client/protocol/caller.hpp"

namespace opkiln::client {

struct CpuFeature {
  const char* name;   // As after the compilers' -m.
  const char* macro;  // What a compiler defines when it may use the feature.
  int level;          // The first x86-64 level that has it; 0 if none does.
  unsigned leaf;      // Where CPUID reports it.
  unsigned subleaf;
  char reg;
  int bit;
  unsigned saved_state;  // The bits of XCR0 that the kernel must have enabled.
};

std::span<const CpuFeature> x86_features();

// Asks the processor, not /proc, so that an emulated CPU is seen as such.
Cpu detect_cpu();

}  // namespace opkiln::client
