// Lists of GPU architectures, and after a "v" CUDA versions.
#include "client/protocol/arch.hpp"
#include "tests/fuzz/fuzzer.hpp"

namespace opkiln::fuzz {
namespace {

void decode_cuda_version(std::string_view text) {
  const int version = parse_cuda_version(text);
  const std::string name = cuda_version_name(version);
  require(must_accept([&] { return parse_cuda_version(name); }) == version);
}

void decode_arch_list(std::string_view input) {
  if (input.starts_with('v')) {
    return decode_cuda_version(input.substr(1));
  }
  const std::vector<Arch> archs = parse_arch_list(input);
  std::string names;
  for (const Arch& arch : archs) {
    require(parse_target(target_name(arch)) == arch);
    names += target_name(arch) + " ";
  }
  require(must_accept([&] { return parse_arch_list(names); }) == archs);
}

Seeds arch_seeds() {
  return {"7.5;8.6+PTX 9.0a,10.0f", "Ampere Blackwell+Tegra+PTX", "86", "v12.4.1",
          target_name(Arch{90, 'a'}) + " " + target_name(Arch{75, 0, true})};
}

}  // namespace

const Fuzzer k_arch_fuzzer{"arch", arch_seeds, decode_arch_list};

}  // namespace opkiln::fuzz
