#include "daemon/toolchain/cpu_target.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "base/text.hpp"
#include "client/protocol/cpu.hpp"

namespace opkiln::daemon {
namespace {

// Index 0 is level 1.
const Words k_x86_levels{"x86-64", "x86-64-v2", "x86-64-v3", "x86-64-v4"};
constexpr const char* k_arm_level = "armv8-a";

Words features_lacking(const Words& wanted, const Words& present) {
  Words lacking;
  std::ranges::set_difference(wanted, present, std::back_inserter(lacking));
  return lacking;
}

std::string shortfall(const client::Cpu& wanted, const client::Cpu& cpu) {
  return wanted.architecture != cpu.architecture
             ? wanted.architecture
             : join(features_lacking(wanted.features, cpu.features), ", ");
}

Words as_feature_flags(const Words& features) {
  return transformed(features, [](auto& feature) { return "-m" + feature; });
}

}  // namespace

CpuTarget named_cpu_target(const std::string& name) {
  if (name == k_arm_level) {
    return {name, {"aarch64", {}}};
  }
  const auto level = std::ranges::find(k_x86_levels, name);
  if (level == k_x86_levels.end()) {
    fail("'{}' is not a CPU target. They are {} and {}.", name, join(k_x86_levels, ", "),
         k_arm_level);
  }
  CpuTarget target{name, {"x86_64", {}}};
  for (const client::CpuFeature& feature : client::x86_features()) {
    if (feature.level != 0 && feature.level <= level - k_x86_levels.begin() + 1) {
      target.cpu.features.emplace_back(feature.name);
    }
  }
  std::ranges::sort(target.cpu.features);
  return target;
}

CpuTarget cpu_target(const client::Cpu& cpu, const std::string& chosen) {
  if (!chosen.empty()) {
    CpuTarget target = named_cpu_target(chosen);
    if (const std::string lacking = shortfall(target.cpu, cpu); !lacking.empty()) {
      fail(
          "OPKILN_CPU is {}, which needs {}, and this CPU has not got that. Unset it, or "
          "build for other machines with `opkiln prewarm --cpu {}`.",
          chosen, lacking, chosen);
    }
    return target;
  }
  for (auto level = k_x86_levels.rbegin(); level != k_x86_levels.rend(); ++level) {
    if (shortfall(named_cpu_target(*level).cpu, cpu).empty()) {
      return {*level, cpu};
    }
  }
  return {k_arm_level, cpu};
}

bool is_native(std::string_view flag) { return flag == "-march=native" || flag == "-mcpu=native"; }

Words level_flags(const CpuTarget& target) {
  return Words{target.name == k_arm_level ? "-march=armv8-a" : "-march=x86-64"} +
         as_feature_flags(named_cpu_target(target.name).cpu.features);
}

Words extra_feature_flags(const CpuTarget& target) {
  return as_feature_flags(
      features_lacking(target.cpu.features, named_cpu_target(target.name).cpu.features));
}

Words features_of_macros(const Words& macros) {
  Words features;
  if (std::ranges::count(macros, "__x86_64__") > 0) {
    for (const client::CpuFeature& feature : client::x86_features()) {
      if (std::ranges::count(macros, feature.macro) > 0) {
        features.emplace_back(feature.name);
      }
    }
  }
  std::ranges::sort(features);
  return features;
}

std::string unmet_requirement(const cache::Requirements& requirements, const client::Cpu& cpu,
                              int glibc) {
  const std::string lacking =
      shortfall({requirements.cpu_architecture, requirements.cpu_features}, cpu);
  if (!lacking.empty()) {
    return "needs " + lacking;
  }
  if (requirements.glibc > glibc) {
    return fmt::format("needs glibc {}.{}", requirements.glibc / 1000, requirements.glibc % 1000);
  }
  return "";
}

}  // namespace opkiln::daemon
