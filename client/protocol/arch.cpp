#include "client/protocol/arch.hpp"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <set>

#include "base/error.hpp"
#include "base/text.hpp"

namespace opkiln {
namespace {

struct Generation {
  std::string_view name;
  std::string_view entries;
};

// As the newest PyTorch expands them.
constexpr Generation k_generations[] = {
    {"Kepler", "3.5+PTX"},
    {"Kepler+Tesla", "3.7"},
    {"Maxwell", "5.0 5.2+PTX"},
    {"Maxwell+Tegra", "5.3"},
    {"Pascal", "6.0 6.1+PTX"},
    {"Volta", "7.0+PTX"},
    {"Volta+Tegra", "7.2"},
    {"Turing", "7.5+PTX"},
    {"Ampere", "8.0 8.6+PTX"},
    {"Ampere+Tegra", "8.7"},
    {"Ada", "8.9+PTX"},
    {"Hopper", "9.0+PTX"},
    {"Blackwell", "10.0 10.3 12.0 12.1+PTX"},
    {"Blackwell+Tegra", "11.0"},
    {"Rubin", "10.7+PTX"},
};

bool take_prefix(std::string_view& text, std::string_view prefix) {
  const bool present = text.starts_with(prefix);
  text.remove_prefix(present ? prefix.size() : 0);
  return present;
}

bool take_suffix(std::string_view& text, std::string_view suffix) {
  const bool present = text.ends_with(suffix);
  text.remove_suffix(present ? suffix.size() : 0);
  return present;
}

std::string in_lower_case(std::string_view text) {
  std::string lower(text);
  std::ranges::transform(lower, lower.begin(), [](unsigned char c) { return std::tolower(c); });
  return lower;
}

// At most three digits, so that arithmetic on the result cannot overflow.
std::optional<int> take_number(std::string_view& text) {
  const std::size_t digits = std::min(text.find_first_not_of("0123456789"), text.size());
  if (digits == 0 || digits > 3) {
    return std::nullopt;
  }
  int number = 0;
  std::from_chars(text.data(), text.data() + digits, number);
  text.remove_prefix(digits);
  return number;
}

std::optional<Arch> with_suffix(int capability, std::string_view suffix, bool ptx) {
  const bool exists =
      suffix.empty() || (suffix == "a" && capability >= 90) || (suffix == "f" && capability >= 100);
  if (capability < 30 || !exists) {
    return std::nullopt;
  }
  return Arch{capability, suffix.empty() ? '\0' : suffix[0], ptx};
}

// "8.6", "9.0a", or "86" as in CMake's lists.
std::optional<Arch> parse_capability(std::string_view text) {
  const std::optional<int> first = take_number(text);
  if (!first) {
    return std::nullopt;
  }
  if (!take_prefix(text, ".")) {
    return with_suffix(*first, text, false);
  }
  const std::optional<int> minor = take_number(text);
  if (!minor || *minor > 9 || *first > 99) {
    return std::nullopt;
  }
  return with_suffix(*first * 10 + *minor, text, false);
}

// Also nvcc's "sm_86" and "compute_86", "sm86", and CMake's "86-real" and "86-virtual".
std::optional<Arch> parse_entry(std::string_view text) {
  const bool is_ptx = take_prefix(text, "compute_") || take_suffix(text, "-virtual");
  if (!is_ptx && !take_prefix(text, "sm_") && !take_prefix(text, "sm")) {
    take_suffix(text, "-real");
  }
  const std::optional<Arch> arch = parse_capability(text);
  return arch ? std::optional(Arch{arch->capability, arch->suffix, is_ptx}) : arch;
}

std::set<Arch> archs_in(std::string_view list) {
  std::set<Arch> archs;
  // Dockerfiles, env files and YAML leave their quotes and brackets in a value.
  for (const std::string& entry : split(list, " ,;\t\r\n\"'\\[]")) {
    const std::string lower = in_lower_case(entry);
    std::string_view name = lower;
    const bool with_ptx = take_suffix(name, "+ptx");
    const auto* generation = std::ranges::find_if(
        k_generations, [&](const Generation& each) { return in_lower_case(each.name) == name; });
    const std::optional<Arch> arch = parse_entry(name);
    if (!arch && generation == std::end(k_generations)) {
      fail(
          "\"{}\" is not a GPU architecture. Write a compute capability (8.6, 8.6+PTX, 9.0a, "
          "10.0f), a target (sm_90a, compute_75) or a name (Ampere, Hopper). The suffix a needs "
          "9.0 or later, and f needs 10.0.",
          entry);
    }
    const std::set<Arch> named = arch ? std::set<Arch>{*arch} : archs_in(generation->entries);
    archs.insert(named.begin(), named.end());
    if (with_ptx) {
      archs.insert({named.rbegin()->capability, named.rbegin()->suffix, true});
    }
  }
  return archs;
}

// Cubins are not promised to run on another Tegra, nor between Tegra and desktop.
bool is_tegra(int capability) {
  constexpr int k_tegra[] = {32, 53, 62, 72, 87, 88, 101, 110};
  return std::ranges::count(k_tegra, capability) != 0;
}

}  // namespace

std::vector<Arch> parse_arch_list(std::string_view list) {
  const std::set<Arch> archs = archs_in(list);
  if (archs.empty()) {
    fail("the architecture list \"{}\" is empty. Name at least one, such as 8.0.", list);
  }
  return {archs.begin(), archs.end()};
}

int parse_cuda_version(std::string_view text) {
  std::string_view rest = text;
  const std::optional<int> major = take_number(rest);
  const std::optional<int> minor = take_prefix(rest, ".") ? take_number(rest) : 0;
  const std::optional<int> patch = take_prefix(rest, ".") ? take_number(rest) : 0;
  if (!major || !minor || !patch || !rest.empty() || *major < 10 || *major > 99 || *minor > 99) {
    fail(
        "\"{}\" is not a CUDA version. Write one from 10.2 on, such as 12.4, as nvidia-smi shows "
        "it after \"CUDA Version\".",
        text);
  }
  return *major * 1000 + *minor * 10;
}

std::string cuda_version_name(int version) {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

std::string capability_name(int capability) {
  return fmt::format("{}.{}", capability / 10, capability % 10);
}

std::string target_name(const Arch& arch) {
  return fmt::format("{}_{}{}", arch.ptx ? "compute" : "sm", arch.capability,
                     std::string(arch.suffix != 0 ? 1 : 0, arch.suffix));
}

std::optional<Arch> parse_target(std::string_view name) {
  const bool ptx = take_prefix(name, "compute_");
  if (!ptx && !take_prefix(name, "sm_")) {
    return std::nullopt;
  }
  const std::optional<int> capability = take_number(name);
  return capability ? with_suffix(*capability, name, ptx) : std::nullopt;
}

bool target_serves(const Arch& target, const Arch& wanted) {
  if ((wanted.suffix != 0 && target.suffix != wanted.suffix) || (wanted.ptx && !target.ptx)) {
    return false;
  }
  if (target.capability >= wanted.capability || target.suffix == 'a') {
    return target.capability == wanted.capability;
  }
  if (target.ptx && target.suffix == 0) {
    return true;
  }
  return target.capability / 10 == wanted.capability / 10 && !is_tegra(target.capability) &&
         !is_tegra(wanted.capability);
}

}  // namespace opkiln
