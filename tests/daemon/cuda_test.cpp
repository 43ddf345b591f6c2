#include "client/protocol/arch.hpp"
#include "daemon/toolchain/cuda/compatibility.hpp"
#include "daemon/toolchain/flags.hpp"
#include "tests/support/catch.hpp"

namespace opkiln::daemon {
namespace {

std::string targets_of(const std::string& list) {
  std::string names;
  for (const Arch& arch : parse_arch_list(list)) {
    names += (names.empty() ? "" : " ") + target_name(arch);
  }
  return names;
}

// As the real libraries report themselves.
CudaInstall nvrtc(int version) {
  const std::map<int, std::vector<int>> capabilities{
      {10020, {30, 35, 37, 50, 52, 60, 61, 70, 75}},
      {11000, {35, 37, 50, 52, 60, 61, 70, 75, 80}},
      {11080, {35, 37, 50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90}},
      {12000, {50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90}},
      {12080, {50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 120}},
      {12090, {50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 103, 120, 121}},
      {13000, {75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121}}};
  return {.version = version, .capabilities = capabilities.at(version)};
}

GpuRequest wish(const std::string& target, int driver) { return {*parse_target(target), driver}; }

// "11.8 sm_86 11.0": the compiler, the target and the oldest driver.
std::string chosen(const std::vector<int>& versions, const std::string& gpu, int driver) {
  std::vector<CudaInstall> toolchains;
  for (const int version : versions) {
    toolchains.push_back(nvrtc(version));
  }
  const std::vector<CudaPlan> plans = rank_cuda_plans(toolchains, wish(gpu, driver));
  for (const CudaPlan& plan : plans) {
    CHECK(rank_device_code({.gpu_target = plan.target, .min_driver = plan.min_driver},
                           wish(gpu, driver)));
  }
  return plans.empty() ? "none"
                       : cuda_version_name(plans[0].toolchain.version) + " " + plans[0].target +
                             " " + cuda_version_name(plans[0].min_driver);
}

int rank(const std::string& target, int min_driver, const std::string& gpu, int driver) {
  return rank_device_code({.gpu_target = target, .min_driver = min_driver}, wish(gpu, driver))
      .value_or(-1);
}

bool runs(const std::string& target, const std::string& gpu) {
  return rank(target, 0, gpu, 0) >= 0;
}

TEST_CASE("architecture lists take torch's spellings and the compilers'") {
  CHECK(targets_of("12.1;9.0 10.3,12.0  10.0;") == "sm_90 sm_100 sm_103 sm_120 sm_121");
  CHECK(targets_of("9.0a 10.0f 9.0 sm_90a") == "sm_90 sm_90a sm_100f");
  CHECK(targets_of("8.6+PTX") == "sm_86 compute_86");
  CHECK(targets_of("9.0a+PTX") == "sm_90a compute_90a");
  CHECK(targets_of("compute_75 sm_120 86") == "compute_75 sm_86 sm_120");
  CHECK(targets_of("Ampere") == "sm_80 sm_86 compute_86");
  CHECK(targets_of("Ampere+Tegra+PTX") == "sm_87 compute_87");
}

TEST_CASE("a list may be spelled as for CMake, or as a Dockerfile leaves it") {
  for (const std::string list : {"\"8.0;8.6+PTX;\"", "'8.0 8.6+ptx'\r", "ampere", "[8.0, 8.6+PTX]",
                                 "80-real;86-real;86-virtual", "SM80,sm_86,compute_86"}) {
    CHECK(targets_of(list) == "sm_80 sm_86 compute_86");
  }
}

TEST_CASE("an entry that is no architecture is refused by name") {
  for (const std::string junk : {"banana", "9", "9.", ".9", "9.10", "8.6a", "9.0f", "9.0b", "sm_",
                                 "sm_9", "8.6+TPX", "+PTX", "-8.0", "8.0.1", "99999999999.0"}) {
    CHECK_THROWS_WITH(parse_arch_list("8.0 " + junk + " 9.0"), mentions('"' + junk + '"'));
  }
  CHECK_THROWS_WITH(parse_arch_list(""), mentions("empty"));
  CHECK_THROWS_WITH(parse_arch_list(" ; "), mentions("empty"));
}

TEST_CASE("CUDA versions") {
  CHECK(parse_cuda_version("12.4") == 12040);
  CHECK(parse_cuda_version("12.4.1") == 12040);
  CHECK(parse_cuda_version("13") == 13000);
  CHECK(parse_cuda_version("12.10") == 12100);
  for (const std::string junk : {"", "cu124", "124", "12.", "12.x", "550.54", "9.2", "12.4 "}) {
    CHECK_THROWS_WITH(parse_cuda_version(junk), mentions('"' + junk + '"'));
  }
}

TEST_CASE("the driver rules out compilers of a later major version") {
  CHECK(chosen({13000, 12090, 11080}, "sm_86", 11040) == "11.8 sm_86 11.0");
  CHECK(chosen({13000, 12090}, "sm_86", 11040) == "none");
  CHECK(chosen({11080, 10020}, "sm_75", 10020) == "10.2 compute_75 10.2");
}

TEST_CASE("the newest compiler does not win for being newest") {
  CHECK(chosen({13000, 12090}, "sm_70", 13000) == "12.9 sm_70 12.0");
  CHECK(chosen({12090, 13000}, "sm_90", 13000) == "12.9 sm_90 12.0");
  CHECK(chosen({12090, 12000}, "sm_90", 12020) == "12.0 sm_90 12.0");
}

TEST_CASE("a GPU that is newer than the compiler gets a lower cubin, else PTX") {
  CHECK(chosen({12080}, "sm_121", 13000) == "12.8 sm_120 12.0");
  CHECK(chosen({12080, 13000}, "sm_121", 13000) == "13.0 sm_121 13.0");
  CHECK(chosen({12000}, "sm_120", 12080) == "12.0 compute_90 12.0");
  CHECK(chosen({12000, 12090}, "sm_120", 12080) == "12.9 sm_120 12.0");
  CHECK(chosen({11000}, "sm_86", 11040) == "11.0 compute_80 11.0");
  CHECK(chosen({12090}, "sm_110", 13000) == "12.9 compute_103 12.9");
  CHECK(chosen({12090}, "sm_110", 12080) == "none");
}

TEST_CASE("with no driver in mind, the code that most drivers load is built") {
  CHECK(chosen({13000, 12090, 11080, 10020}, "sm_75", 0) == "11.8 sm_75 11.0");
  CHECK(chosen({13000, 12090, 11080}, "sm_120", 0) == "12.9 sm_120 12.0");
  CHECK(chosen({13000, 12090, 11080}, "compute_86", 0) == "11.8 compute_86 11.8");
}

TEST_CASE("a suffix is honoured or nothing is built") {
  CHECK(chosen({11080, 12000}, "sm_90a", 0) == "12.0 sm_90a 12.0");
  CHECK(chosen({11080}, "sm_90a", 0) == "none");
  CHECK(chosen({12080}, "sm_100f", 0) == "none");
  CHECK(chosen({12090}, "sm_107f", 0) == "12.9 sm_103f 12.0");
  CHECK(chosen({12080}, "sm_103a", 0) == "none");
}

TEST_CASE("code runs only where NVIDIA promises it") {
  CHECK(runs("sm_80", "sm_89"));
  CHECK(runs("sm_90a", "sm_90"));
  CHECK(runs("sm_100f", "sm_103"));
  CHECK(runs("compute_75", "sm_120"));
  CHECK_FALSE(runs("sm_86", "sm_80"));
  CHECK_FALSE(runs("sm_70", "sm_80"));
  CHECK_FALSE(runs("sm_100", "sm_120"));
  CHECK_FALSE(runs("sm_100a", "sm_103"));
  CHECK_FALSE(runs("compute_90a", "sm_100"));
  CHECK_FALSE(runs("compute_100f", "sm_120"));
  CHECK_FALSE(runs("sm_80", "sm_87"));
  CHECK_FALSE(runs("sm_87", "sm_89"));
  CHECK_FALSE(runs("sm_90", "sm_90a"));
  CHECK_FALSE(runs("sm_90", "compute_90"));
  CHECK_FALSE(runs("", "sm_90"));
}

TEST_CASE("stored code is ranked by fit, and never served to an older driver") {
  CHECK(rank("sm_86", 12000, "sm_86", 11040) == -1);
  CHECK(rank("compute_86", 12090, "sm_86", 12040) == -1);
  CHECK(rank("sm_86", 11000, "sm_86", 13000) > rank("sm_80", 13000, "sm_86", 13000));
  CHECK(rank("sm_80", 11000, "sm_86", 13000) > rank("compute_86", 13000, "sm_86", 13000));
  CHECK(rank("sm_90", 11000, "sm_90", 13000) > rank("sm_90a", 13000, "sm_90", 13000));
  CHECK(rank("sm_90", 13000, "sm_90", 13000) > rank("sm_90", 11000, "sm_90", 13000));
  CHECK(rank("sm_90", 11000, "sm_90", 0) > rank("sm_90", 13000, "sm_90", 0));
}

TEST_CASE("the remedy names a package that fits both GPU and driver") {
  const auto remedy = [](const std::string& gpu, int driver) {
    return cuda_remedy(wish(gpu, driver), CudaCompiler::nvrtc);
  };
  CHECK_THAT(remedy("sm_86", 11040), mentions("nvidia-cuda-nvrtc-cu11"));
  CHECK_THAT(remedy("sm_70", 13000), mentions("nvidia-cuda-nvrtc-cu12"));
  CHECK_THAT(remedy("sm_90", 13000), mentions("nvidia-cuda-nvrtc==13.*"));
  CHECK_THAT(remedy("sm_75", 10020), mentions("cudatoolkit=10.2"));
  CHECK_THAT(remedy("sm_120", 0), mentions("12.8 or later") && mentions("nvrtc-cu12"));
  CHECK_THAT(remedy("sm_90a", 11080), mentions("Update the NVIDIA driver"));
}

TEST_CASE("nvcc's options are known in each of their spellings") {
  const auto flags = parse_flags({"-O3", "--std", "c++20", "--compiler-bindir=g++-11",
                                  "--maxrregcount", "64", "-DA=1,2", "-fPIC"},
                                 Dialect::nvcc);
  CHECK(value_of(flags, "-O") == "3");
  CHECK(value_of(flags, "-std") == "c++20");
  CHECK(value_of(flags, "-ccbin") == "g++-11");
  CHECK(value_of(flags, "-maxrregcount") == "64");
  CHECK(value_of(flags, "-D") == "A=1,2");
  CHECK(flags.back().effect == Effect::code);
  CHECK_THROWS_WITH(parse_flags({"-ccbin"}, Dialect::nvcc), mentions("-ccbin needs a value"));
}

}  // namespace
}  // namespace opkiln::daemon
