#include "client/protocol/cpu.hpp"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include <algorithm>
#include <array>

namespace opkiln::client {
namespace {

constexpr unsigned k_extended = 0x80000001;
constexpr unsigned k_ymm = 0x6;
constexpr unsigned k_zmm = 0xe6;
constexpr unsigned k_tiles = 0x60000;

// Grouped by leaf, since each CPUID traps to the hypervisor.
constexpr auto k_features = std::to_array<CpuFeature>({
    {"sse3", "__SSE3__", 2, 1, 0, 'c', 0, 0},
    {"pclmul", "__PCLMUL__", 0, 1, 0, 'c', 1, 0},
    {"ssse3", "__SSSE3__", 2, 1, 0, 'c', 9, 0},
    {"fma", "__FMA__", 3, 1, 0, 'c', 12, k_ymm},
    {"cx16", "__GCC_HAVE_SYNC_COMPARE_AND_SWAP_16", 2, 1, 0, 'c', 13, 0},
    {"sse4.1", "__SSE4_1__", 2, 1, 0, 'c', 19, 0},
    {"sse4.2", "__SSE4_2__", 2, 1, 0, 'c', 20, 0},
    {"movbe", "__MOVBE__", 3, 1, 0, 'c', 22, 0},
    {"popcnt", "__POPCNT__", 2, 1, 0, 'c', 23, 0},
    {"aes", "__AES__", 0, 1, 0, 'c', 25, 0},
    {"avx", "__AVX__", 3, 1, 0, 'c', 28, k_ymm},
    {"f16c", "__F16C__", 3, 1, 0, 'c', 29, k_ymm},
    {"rdrnd", "__RDRND__", 0, 1, 0, 'c', 30, 0},
    {"bmi", "__BMI__", 3, 7, 0, 'b', 3, 0},
    {"avx2", "__AVX2__", 3, 7, 0, 'b', 5, k_ymm},
    {"bmi2", "__BMI2__", 3, 7, 0, 'b', 8, 0},
    {"avx512f", "__AVX512F__", 4, 7, 0, 'b', 16, k_zmm},
    {"avx512dq", "__AVX512DQ__", 4, 7, 0, 'b', 17, k_zmm},
    {"adx", "__ADX__", 0, 7, 0, 'b', 19, 0},
    {"avx512ifma", "__AVX512IFMA__", 0, 7, 0, 'b', 21, k_zmm},
    {"avx512cd", "__AVX512CD__", 4, 7, 0, 'b', 28, k_zmm},
    {"sha", "__SHA__", 0, 7, 0, 'b', 29, 0},
    {"avx512bw", "__AVX512BW__", 4, 7, 0, 'b', 30, k_zmm},
    {"avx512vl", "__AVX512VL__", 4, 7, 0, 'b', 31, k_zmm},
    {"avx512vbmi", "__AVX512VBMI__", 0, 7, 0, 'c', 1, k_zmm},
    {"avx512vbmi2", "__AVX512VBMI2__", 0, 7, 0, 'c', 6, k_zmm},
    {"gfni", "__GFNI__", 0, 7, 0, 'c', 8, 0},
    {"vaes", "__VAES__", 0, 7, 0, 'c', 9, k_ymm},
    {"vpclmulqdq", "__VPCLMULQDQ__", 0, 7, 0, 'c', 10, k_ymm},
    {"avx512vnni", "__AVX512VNNI__", 0, 7, 0, 'c', 11, k_zmm},
    {"avx512bitalg", "__AVX512BITALG__", 0, 7, 0, 'c', 12, k_zmm},
    {"avx512vpopcntdq", "__AVX512VPOPCNTDQ__", 0, 7, 0, 'c', 14, k_zmm},
    {"amx-bf16", "__AMX_BF16__", 0, 7, 0, 'd', 22, k_tiles},
    {"avx512fp16", "__AVX512FP16__", 0, 7, 0, 'd', 23, k_zmm},
    {"amx-tile", "__AMX_TILE__", 0, 7, 0, 'd', 24, k_tiles},
    {"amx-int8", "__AMX_INT8__", 0, 7, 0, 'd', 25, k_tiles},
    {"avxvnni", "__AVXVNNI__", 0, 7, 1, 'a', 4, k_ymm},
    {"avx512bf16", "__AVX512BF16__", 0, 7, 1, 'a', 5, k_zmm},
    {"lzcnt", "__LZCNT__", 3, k_extended, 0, 'c', 5, 0},
    {"sse4a", "__SSE4A__", 0, k_extended, 0, 'c', 6, 0},
    {"fma4", "__FMA4__", 0, k_extended, 0, 'c', 16, k_ymm},
});

#if defined(__x86_64__)

// In the order a, b, c, d; all zero for a leaf that the CPU lacks.
std::array<unsigned, 4> cpuid(unsigned leaf, unsigned subleaf) {
  std::array<unsigned, 4> regs{};
  __get_cpuid_count(leaf, subleaf, regs.data(), &regs[1], &regs[2], &regs[3]);
  return regs;
}

unsigned saved_state() {
  unsigned low = 0;
  unsigned high = 0;
  if ((cpuid(1, 0)[2] & bit_OSXSAVE) != 0) {
    __asm__("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  }
  return low;
}

Cpu probe() {
  Cpu cpu{.architecture = "x86_64"};
  const unsigned saved = saved_state();
  std::array<unsigned, 4> regs{};
  std::pair<unsigned, unsigned> asked{};
  for (const CpuFeature& feature : k_features) {
    if (asked != std::pair(feature.leaf, feature.subleaf)) {
      asked = {feature.leaf, feature.subleaf};
      regs = cpuid(feature.leaf, feature.subleaf);
    }
    const bool reported = ((regs[feature.reg - 'a'] >> feature.bit) & 1) != 0;
    if (reported && (saved & feature.saved_state) == feature.saved_state) {
      cpu.features.emplace_back(feature.name);
    }
  }
  std::sort(cpu.features.begin(), cpu.features.end());
  return cpu;
}

#else

Cpu probe() { return {.architecture = "aarch64"}; }

#endif

}  // namespace

std::span<const CpuFeature> x86_features() { return k_features; }

Cpu detect_cpu() {
  static const Cpu cpu = probe();
  return cpu;
}

}  // namespace opkiln::client
