#include "daemon/toolchain/target_fixes.hpp"

#include <set>

#include "client/protocol/arch.hpp"
#include "daemon/toolchain/cuda/compatibility.hpp"

namespace opkiln::daemon {
namespace {

// One image that a command asks for.
struct Target {
  Arch code;
  Arch source;  // The virtual architecture that it is compiled as.

  auto operator<=>(const Target&) const = default;
};

Arch virtual_of(const Arch& arch) { return {arch.capability, arch.suffix, true}; }

std::string gencode_flag(const Target& target) {
  return fmt::format("-gencode=arch={},code={}", target_name(target.source),
                     target_name(target.code));
}

// Of "arch=compute_80,code=[sm_80,sm_86]". Empty if it is not understood, as for LTO.
std::set<Target> gencode_targets(const std::string& value) {
  std::vector<Arch> named;
  for (const std::string& word : split(value, "=,[]\"\\ ")) {
    if (const std::optional<Arch> arch = parse_target(word)) {
      named.push_back(*arch);
    } else if (word != "arch" && word != "code") {
      return {};
    }
  }
  std::set<Target> targets;
  for (size_t index = 1; value.starts_with("arch=") && index < named.size(); ++index) {
    targets.insert({named[index], named[0]});
  }
  return targets;
}

// Of -arch and -code, which act together. Alone, -arch=sm_80 stands for its PTX too.
std::set<Target> arch_targets(const std::vector<Flag>& flags) {
  const std::string name = value_of(flags, "-arch");
  std::string codes;
  for (const Flag& flag : flags) {
    codes += flag.name == "-code" ? *flag.value + "," : "";
  }
  const std::optional<Arch> arch = parse_target(name);
  if (!arch || !codes.empty()) {
    return arch && arch->ptx ? gencode_targets(fmt::format("arch={},code={}", name, codes))
                             : std::set<Target>{};
  }
  const Arch source = virtual_of(*arch);
  return {{*arch, source}, {source, source}};
}

// Takes the flags apart. Those that it does not understand stay as they are.
struct Targets {
  explicit Targets(const Words& words) {
    const std::vector<Flag> parsed = parse_flags(words, Dialect::nvcc);
    for (const Flag& flag : parsed) {
      std::set<Target> own = flag.effect != Effect::target ? std::set<Target>{}
                             : flag.name == "-gencode"     ? gencode_targets(*flag.value)
                                                           : arch_targets(parsed);
      all.insert(own.begin(), own.end());
      flags.emplace_back(flag.words, std::move(own));
    }
  }

  // A flag that loses nothing keeps its place and spelling, and so the command keeps its key.
  Words words_with(const std::set<Target>& kept) const {
    Words words;
    std::set<Target> written;
    const auto add_those = [&](const auto& is_wanted) {
      for (const Target& target : kept) {
        if (is_wanted(target) && written.insert(target).second) {
          words.push_back(gencode_flag(target));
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

  // A GPU older than all of them may lack what the code needs, and a kernel may then be empty
  // without a word. 8.6 has no instruction that 8.0 lacks.
  bool may_gain(const Arch& gpu) const {
    const auto is_specific = [](const Target& target) { return target.code.suffix != 0; };
    const auto is_no_newer = [&](const Target& target) {
      return (target.code.capability == 86 ? 80 : target.code.capability) <= gpu.capability;
    };
    return std::ranges::none_of(all, is_specific) && std::ranges::any_of(all, is_no_newer);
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

// What a GPU gains if no cubin of the list runs on it.
std::optional<Target> addition_for(const Arch& gpu, const Targets& targets,
                                   const CudaInstall& nvcc) {
  const std::set<Target> buildable = targets.buildable_by(nvcc);
  if (gpu.ptx || !can_build(nvcc, gpu)) {
    return std::nullopt;
  }
  // The driver would do the same at each start, and only if it is as new as nvcc.
  if (const std::set<Target> picked = picked_for(buildable, gpu); !picked.empty()) {
    const Target& first = *picked.begin();
    const bool is_generic_ptx = first.code.ptx && first.source.suffix == 0;
    return is_generic_ptx ? std::optional(Target{{gpu.capability}, first.source}) : std::nullopt;
  }
  if (!targets.may_gain(gpu)) {
    return std::nullopt;
  }
  // Code from before Volta may count on a warp's lockstep, which only its own architecture keeps.
  if (!buildable.empty()) {
    const Arch newest = buildable.rbegin()->source;
    if (newest.capability < std::min(70, gpu.capability)) {
      return Target{{gpu.capability}, newest};
    }
  }
  return Target{gpu, virtual_of(gpu)};
}

std::string narrow_or_add(Words& words, const std::vector<Arch>& gpus, const CudaInstall& nvcc) {
  const Targets targets(words);
  const std::set<Target> buildable = targets.buildable_by(nvcc);
  std::set<Target> kept;
  std::set<Target> added;
  Words unserved;
  for (const Arch& gpu : gpus) {
    std::set<Target> picked = picked_for(buildable, gpu);
    if (const std::optional<Target> addition = addition_for(gpu, targets, nvcc)) {
      added.insert(*addition);
    } else if (picked.empty() && !gpu.ptx) {
      unserved.push_back(target_name(gpu));
    }
    kept.merge(picked);
  }
  kept.insert(added.begin(), added.end());
  if (kept.empty()) {
    kept = targets.all;
  }
  // It lets the package run on newer GPUs, as on other nodes that share the environment.
  const auto is_ptx = [](const Target& target) { return target.code.ptx; };
  std::ranges::copy_if(buildable, std::inserter(kept, kept.end()), is_ptx);
  if (buildable.empty() && !added.empty() && std::ranges::any_of(targets.all, is_ptx)) {
    kept.insert({added.rbegin()->source, added.rbegin()->source});
  }
  words = targets.words_with(kept);
  if (!unserved.empty()) {
    return fmt::format("a file is built for {}, and none of that runs on {}", names_of(kept),
                       join(unserved, ", "));
  }
  if (!added.empty()) {
    return fmt::format("also building for {}, which the package does not list", names_of(added));
  }
  return kept == targets.all
             ? ""
             : fmt::format("building only {} of {} targets, as your GPUs need no other",
                           names_of(kept), targets.all.size());
}

// With the newest one's PTX, as nvcc's own default has.
Words flags_for(const std::vector<Arch>& gpus) {
  std::set<Arch> codes(gpus.begin(), gpus.end());
  codes.insert(gpus.back().suffix == 0 ? virtual_of(gpus.back()) : gpus.back());
  return transformed(codes,
                     [](const Arch& code) { return gencode_flag({code, virtual_of(code)}); });
}

// nvcc refuses a list of targets with these.
bool takes_one_target(const std::vector<Flag>& flags) {
  static const std::set<std::string> names{"-ptx", "--ptx", "-cubin",       "--cubin",
                                           "-E",   "-dlto", "--preprocess", "--dlink-time-opt",
                                           "-lto", "--lto", "-optix-ir",    "--optix-ir"};
  return std::ranges::any_of(flags, [](const Flag& flag) { return names.contains(flag.words[0]); });
}

}  // namespace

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

std::string fit_targets_to(Words& words, const std::vector<Arch>& gpus, const CudaInstall& nvcc) {
  const std::vector<Flag> flags = parse_flags(words, Dialect::nvcc);
  const auto is_no_target = [](const Flag& flag) { return flag.effect != Effect::target; };
  const auto is_no_arch = [](const Flag& flag) { return flag.name != "-arch"; };
  const std::string arch = value_of(flags, "-arch");
  const bool is_open = arch == "native" || arch == "all" || arch == "all-major";
  const auto possible = filtered(gpus, [&](const Arch& gpu) { return can_build(nvcc, gpu); });
  const Targets targets(words);
  if (takes_one_target(flags)) {
    const bool is_too_old =
        !possible.empty() && targets.may_gain(possible[0]) && targets.buildable_by(nvcc).empty();
    if (!is_too_old && (possible.empty() || arch != "native")) {
      return "";
    }
    const std::string oldest = target_name(possible[0]);
    words = words_of(filtered(flags, is_no_target)) + Words{"-arch=" + oldest};
    return is_too_old ? fmt::format("also building for {}, which the package does not list", oldest)
                      : "";
  }
  if (!possible.empty() && (is_open || std::ranges::all_of(flags, is_no_target))) {
    words = words_of(filtered(flags, is_no_arch)) + flags_for(possible);
    return "";
  }
  return targets.all.empty() ? "" : narrow_or_add(words, gpus, nvcc);
}

void answer_gpu_detection(Words& words, const Environment& environment) {
  // CMake's own, and that of FindCUDA, of which torch has a copy.
  const auto is_detection = [](const std::string& word) {
    const std::string name = name_of(word);
    return name == "CMakeCUDACompilerABI.cu" || name == "detect_cuda_compute_capabilities.cu" ||
           name == "detect_cuda_compute_capabilities.cpp";
  };
  const auto header = variable(environment, "_OPKILN_GPU_HEADER");
  if (header && std::ranges::any_of(words, is_detection)) {
    append(words, {"-include", *header});
  }
}

}  // namespace opkiln::daemon
