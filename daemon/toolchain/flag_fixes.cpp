#include "daemon/toolchain/flag_fixes.hpp"

#include <set>

#include "base/file.hpp"
#include "base/file_stamps.hpp"
#include "client/protocol/arch.hpp"
#include "daemon/toolchain/cuda/compatibility.hpp"

namespace opkiln::daemon {
namespace {

// 20 for a torch whose header tests "__cplusplus < 202002L".
int standard_of_torch(const Roots& roots) {
  static FileMemo<int> memo;
  for (const Root& root : roots) {
    if (root.path.ends_with("/torch/include")) {
      const std::string header = root.path + "/ATen/ATen.h";
      return memo.of_files({header}, [&] {
        const std::string date = rest_of_line(head_of_file(header, 4096), "__cplusplus < 20");
        return std::atoi(date.substr(0, 2).c_str());
      });
    }
  }
  return 0;
}

// Of what follows "c++" or "gnu++". The drafts have names of their own.
int year_of_standard(const std::string& name) {
  const std::map<std::string, int> others{{"98", 0},  {"0x", 11}, {"1y", 14}, {"1z", 17},
                                          {"2a", 20}, {"2b", 23}, {"2c", 26}};
  return others.contains(name) ? others.at(name) : std::atoi(name.c_str());
}

// One image that a -gencode asks for.
struct Target {
  Arch code;
  Arch source;  // The virtual architecture that it is compiled as.

  auto operator<=>(const Target&) const = default;
};

// Takes the -gencode flags apart. Those that it does not understand, as for LTO, stay as they are.
struct Targets {
  explicit Targets(const Words& words) {
    for (const Flag& flag : parse_flags(words, Dialect::nvcc)) {
      std::vector<Arch> named;
      bool is_understood = flag.name == "-gencode" && flag.value->starts_with("arch=");
      for (const std::string& word : split(is_understood ? *flag.value : "", "=,[]\"\\ ")) {
        const std::optional<Arch> arch = parse_target(word);
        is_understood &= arch || word == "arch" || word == "code";
        append(named, arch ? std::vector{*arch} : std::vector<Arch>{});
      }
      std::set<Target> own;
      for (size_t index = 1; is_understood && index < named.size(); ++index) {
        own.insert({named[index], named[0]});
      }
      all.insert(own.begin(), own.end());
      flags.emplace_back(flag.words, std::move(own));
    }
  }

  // A flag that loses nothing keeps its place and spelling, and so the command keeps its key.
  Words words_with(const std::set<Target>& kept) const {
    Words words;
    const auto add_those = [&](const auto& is_wanted) {
      for (const Target& target : kept) {
        if (is_wanted(target)) {
          words.push_back(fmt::format("-gencode=arch={},code={}", target_name(target.source),
                                      target_name(target.code)));
        }
      }
    };
    for (const auto& flag : flags) {
      if (std::ranges::includes(kept, flag.second)) {
        append(words, flag.first);
      } else {
        add_those([&](const Target& target) { return flag.second.contains(target); });
      }
    }
    add_those([&](const Target& target) { return !all.contains(target); });
    return words;
  }

  std::set<Target> buildable_by(const CudaInstall& nvcc) const {
    std::set<Target> buildable = all;
    std::erase_if(buildable, [&](const Target& target) {
      return !can_build(nvcc, target.code) || !can_build(nvcc, target.source);
    });
    return buildable;
  }

  std::set<Target> all;
  std::vector<std::pair<Words, std::set<Target>>> flags;  // Each one's words and targets.
};

std::string names_of(const std::set<Target>& targets) {
  return join(transformed(targets, [](auto& target) { return target_name(target.code); }), ", ");
}

// A driver takes the newest cubin that the GPU runs, and failing that the newest PTX. Where two
// differ only in their suffix, both stay, and so does its choice.
std::set<Target> picked_for(const std::set<Target>& targets, const Arch& gpu) {
  for (const bool is_ptx : {gpu.ptx, true}) {
    std::set<Target> picked;
    for (const Target& target : targets) {
      if (target.code.ptx == is_ptx && target_serves(target.code, {gpu.capability})) {
        std::erase_if(picked,
                      [&](auto& it) { return it.code.capability < target.code.capability; });
        picked.insert(target);
      }
    }
    if (!picked.empty()) {
      return picked;
    }
  }
  return {};
}

}  // namespace

std::string raise_standard(Words& words, Dialect dialect, const Roots& roots) {
  const int needed = standard_of_torch(roots);
  if (needed == 0) {
    return "";
  }
  const std::vector<Flag> flags = parse_flags(words, dialect);
  const std::string asked = value_of(flags, "-std");
  const size_t year = asked.find("++") + 2;
  // Compilers of some years have C++17 as their default.
  if ((asked.empty() ? 17 : year_of_standard(asked.substr(year))) >= needed ||
      (!asked.empty() && !contains(asked, "++"))) {
    return "";
  }
  const char* usual = dialect == Dialect::gnu ? "gnu++" : "c++";
  const std::string raised =
      fmt::format("-std={}{}", asked.empty() ? usual : asked.substr(0, year), needed);
  words.clear();
  for (Flag flag : flags) {
    if (flag.effect == Effect::for_compiler && !asked.empty()) {
      replace_all(flag.words.back(), "-std=" + asked, raised);
    }
    append(words, flag.name == "-std" ? Words{} : flag.words);
  }
  words.push_back(raised);
  return fmt::format("this torch needs C++{}, so {} takes the place of {}", needed, raised,
                     asked.empty() ? "the compiler's default" : "-std=" + asked);
}

std::string drop_refused_targets(Words& words, const CudaInstall& nvcc) {
  const Targets targets(words);
  const std::set<Target> kept = targets.buildable_by(nvcc);
  std::set<Target> refused = targets.all;
  std::erase_if(refused, [&](const Target& target) { return kept.contains(target); });
  if (kept.empty() || refused.empty()) {
    return "";
  }
  words = targets.words_with(kept);
  return fmt::format("leaving out {}, which {} cannot build", names_of(refused), nvcc.label());
}

std::string keep_targets_for(Words& words, const std::vector<Arch>& gpus, const CudaInstall& nvcc) {
  const Targets targets(words);
  if (targets.all.empty()) {
    return "";
  }
  const std::set<Target> buildable = targets.buildable_by(nvcc);
  std::set<Target> kept;
  std::set<Target> added;
  Words unserved;
  for (const Arch& gpu : gpus) {
    const auto is_older_and_generic = [&](const Target& target) {
      return target.code.capability < gpu.capability && target.code.suffix == 0;
    };
    if (std::set<Target> picked = picked_for(buildable, gpu); !picked.empty() || gpu.ptx) {
      kept.merge(picked);
    } else if (std::ranges::all_of(targets.all, is_older_and_generic) && can_build(nvcc, gpu)) {
      added.insert({gpu, {gpu.capability, gpu.suffix, true}});
    } else {
      unserved.push_back(target_name(gpu));
    }
  }
  kept.insert(added.begin(), added.end());
  if (kept.empty()) {
    kept = targets.all;
  }
  // It lets the package run on newer GPUs, as on other nodes that share the environment.
  std::ranges::copy_if(buildable, std::inserter(kept, kept.end()),
                       [](const Target& target) { return target.code.ptx; });
  words = targets.words_with(kept);
  if (!unserved.empty()) {
    return fmt::format("a file is built for {}, and none of that runs on {}", names_of(kept),
                       join(unserved, ", "));
  }
  if (!added.empty()) {
    return fmt::format("also building for {}, since the package lists only older GPUs",
                       names_of(added));
  }
  return kept == targets.all
             ? ""
             : fmt::format("building only {} of {} targets, as your GPUs need no other",
                           names_of(kept), targets.all.size());
}

}  // namespace opkiln::daemon
