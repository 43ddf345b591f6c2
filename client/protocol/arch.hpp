// GPU architectures and CUDA versions: their spellings, and which GPU runs which code.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace opkiln {

// A real GPU, or an entry of an architecture list.
struct Arch {
  int capability = 0;  // 90 for 9.0.
  char suffix = 0;     // 'a' or 'f', if asked for.
  bool ptx = false;    // PTX is asked for. "8.6+PTX" gives one Arch without and one with.

  auto operator<=>(const Arch&) const = default;
};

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

// Whether code for `target` runs on the GPU, and is of the kind, that `wanted` names.
bool target_serves(const Arch& target, const Arch& wanted);

}  // namespace opkiln
