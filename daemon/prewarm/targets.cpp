#include "daemon/prewarm/targets.hpp"

#include <algorithm>
#include <set>

#include "base/error.hpp"
#include "base/text.hpp"
#include "client/protocol/arch.hpp"
#include "client/protocol/cpu.hpp"

namespace opkiln::daemon {
namespace {

Words list_items(const Words& words) {
  Words items = split(join(words, ","), ",; ");
  if (items.empty() && !words.empty()) {
    fail("a list of targets is empty. Name at least one, or leave it out.");
  }
  return items;
}

CpuTarget parse_cpu(const std::string& spelling) {
  const std::string level = spelling.substr(0, spelling.find('+'));
  CpuTarget target = named_cpu_target(level);
  std::set<std::string> features(target.cpu.features.begin(), target.cpu.features.end());
  for (const std::string& feature : split(spelling.substr(level.size()), "+")) {
    if (target.cpu.architecture != "x86_64" ||
        std::ranges::count(client::x86_features(), feature, &client::CpuFeature::name) == 0) {
      fail("'{}' is not a feature that can be added to {}. Spell it as after -m.", feature, level);
    }
    features.insert(feature);
  }
  target.cpu.features.assign(features.begin(), features.end());
  return target;
}

}  // namespace

void Targets::add_archs(const Words& words) {
  if (!words.empty()) {
    std::ranges::copy(parse_arch_list(join(words, ";")), std::back_inserter(archs));
  }
}

void Targets::add_drivers(const Words& words) {
  std::ranges::transform(list_items(words), std::back_inserter(drivers), parse_cuda_version);
}

void Targets::add_cpus(const Words& words) {
  std::ranges::transform(list_items(words), std::back_inserter(cpus), parse_cpu);
}

Targets Targets::or_else(const Targets& fallback) const {
  return {archs.empty() ? fallback.archs : archs, drivers.empty() ? fallback.drivers : drivers,
          cpus.empty() ? fallback.cpus : cpus};
}

std::vector<GpuRequest> Targets::gpus() const {
  std::vector<GpuRequest> requests;
  for (const Arch& arch : archs) {
    for (const int driver : drivers.empty() ? std::vector{0} : drivers) {
      requests.push_back({arch, driver});
    }
  }
  return requests;
}

std::string cpu_spelling(const CpuTarget& target) {
  std::string spelling = target.name;
  for (const std::string& flag : extra_feature_flags(target)) {
    spelling += "+" + flag.substr(2);
  }
  return spelling;
}

}  // namespace opkiln::daemon
