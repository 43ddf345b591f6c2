// The spellings of GPU architectures and CUDA versions.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "daemon/toolchain/cuda/plan.hpp"

namespace opkiln::daemon {

// Reads TORCH_CUDA_ARCH_LIST's spellings ("8.6+PTX", "9.0a", "Ampere") and the compilers'
// ("sm_90a", "compute_75"), separated by spaces, commas or semicolons. The result is sorted and
// unique. Throws Error, naming the entry, on one it does not know or on an empty list.
std::vector<Arch> parse_arch_list(std::string_view list);

// 12040 for "12.4" or "12.4.1", and 12000 for "12". Throws Error on anything else.
int parse_cuda_version(std::string_view text);

// "12.4" for 12040.
std::string cuda_version_name(int version);

// "9.0" for 90.
std::string capability_name(int capability);

// "sm_90a", or "compute_75" for PTX, and back.
std::string target_name(const Arch& arch);
std::optional<Arch> parse_target(std::string_view name);

}  // namespace opkiln::daemon
