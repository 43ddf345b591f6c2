#include "daemon/cuda/flags.hpp"

#include <algorithm>

#include "client/error.hpp"
#include "client/text.hpp"
#include "daemon/cuda/arch.hpp"

namespace opkiln::daemon {
namespace {

enum class Use { both, nvcc_only, neither, macro, folder, standard, host_compiler, target };

struct KnownFlag {
  std::string_view name;
  std::string_view long_name;
  bool takes_value;
  Use use;
};

// Any other flag goes to either compiler as it is.
constexpr KnownFlag k_known_flags[] = {
    {"-D", "--define-macro", true, Use::macro},
    {"-U", "--undefine-macro", true, Use::macro},
    {"-I", "--include-path", true, Use::folder},
    {"-isystem", "--system-include", true, Use::folder},
    {"-std", "--std", true, Use::standard},
    {"-ccbin", "--compiler-bindir", true, Use::host_compiler},
    {"-arch", "--gpu-architecture", true, Use::target},
    {"-code", "--gpu-code", true, Use::target},
    {"-gencode", "--generate-code", true, Use::target},
    {"-include", "--pre-include", true, Use::both},
    {"-maxrregcount", "--maxrregcount", true, Use::both},
    {"-Xptxas", "--ptxas-options", true, Use::both},
    {"-ftz", "--ftz", true, Use::both},
    {"-fmad", "--fmad", true, Use::both},
    {"-prec-div", "--prec-div", true, Use::both},
    {"-prec-sqrt", "--prec-sqrt", true, Use::both},
    {"-diag-suppress", "--diag-suppress", true, Use::both},
    // These concern host code, or allow what NVRTC is always allowed.
    {"-O", "--optimize", true, Use::nvcc_only},
    {"-g", "--debug", false, Use::nvcc_only},
    {"-Xcompiler", "--compiler-options", true, Use::nvcc_only},
    {"-Xcudafe", "--cudafe-options", true, Use::nvcc_only},
    {"-Xfatbin", "--fatbin-options", true, Use::nvcc_only},
    {"-t", "--threads", true, Use::nvcc_only},
    {"-expt-relaxed-constexpr", "--expt-relaxed-constexpr", false, Use::nvcc_only},
    {"-expt-extended-lambda", "--expt-extended-lambda", false, Use::nvcc_only},
    {"-extended-lambda", "--extended-lambda", false, Use::nvcc_only},
    {"-allow-unsupported-compiler", "--allow-unsupported-compiler", false, Use::nvcc_only},
    {"-Wno-deprecated-gpu-targets", "--Wno-deprecated-gpu-targets", false, Use::nvcc_only},
    // An op's device code is one unit, and a relocatable image would not load.
    {"-rdc", "--relocatable-device-code", true, Use::neither},
};

// A one-letter flag may have its value attached, as in -O3 and -DN=4.
const KnownFlag* match_flag(std::string_view word, std::optional<std::string>& value) {
  const std::string_view name = word.substr(0, word.find('='));
  for (const KnownFlag& flag : k_known_flags) {
    if (name == flag.name || name == flag.long_name) {
      if (name.size() < word.size()) {
        value = word.substr(name.size() + 1);
      }
      return &flag;
    }
  }
  if (word.size() > 2 && word[0] == '-' && std::string_view("DUIO").find(word[1]) != word.npos) {
    value = word.substr(2);
    return std::ranges::find(k_known_flags, word.substr(0, 2), &KnownFlag::name);
  }
  return nullptr;
}

// From "sm_90a" or "arch=compute_90a,code=[sm_90a,compute_90a]".
void add_targets(const std::string& value, std::vector<Arch>& targets) {
  for (const std::string& word : client::split(value, "=,[]\"")) {
    if (const std::optional<Arch> arch = parse_target(word)) {
      targets.push_back(*arch);
    }
  }
}

void place_flag(const KnownFlag& flag, const std::string& value, CudaFlags& sorted) {
  const std::string name(flag.name);
  switch (flag.use) {
    case Use::both:
      sorted.for_nvrtc.push_back(std::string(flag.long_name) + "=" + value);
      [[fallthrough]];
    case Use::nvcc_only:
      sorted.for_nvcc.push_back(flag.takes_value ? name + "=" + value : name);
      break;
    case Use::macro:
      sorted.macros.push_back(name + value);
      break;
    case Use::folder:
      sorted.for_nvrtc.push_back("-I" + value);
      sorted.for_nvcc.push_back(name + "=" + value);
      break;
    case Use::standard:
      sorted.standard = value;
      break;
    case Use::host_compiler:
      sorted.host_compiler = value;
      break;
    case Use::target:
      add_targets(value, sorted.targets);
      break;
    case Use::neither:
      break;
  }
}

}  // namespace

CudaFlags sort_cuda_flags(const std::vector<std::string>& flags) {
  CudaFlags sorted;
  for (auto word = flags.begin(); word != flags.end(); ++word) {
    std::optional<std::string> value;
    const KnownFlag* flag = match_flag(*word, value);
    if (flag == nullptr) {
      sorted.for_nvrtc.push_back(*word);
      sorted.for_nvcc.push_back(*word);
      continue;
    }
    if (flag->takes_value && !value) {
      if (word + 1 == flags.end()) {
        client::fail("the CUDA flag {} needs a value after it", *word);
      }
      value = *++word;
    }
    place_flag(*flag, value.value_or(""), sorted);
  }
  return sorted;
}

}  // namespace opkiln::daemon
