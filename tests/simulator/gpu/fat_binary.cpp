#include <lz4.h>
#include <zstd.h>

#include "tests/simulator/gpu/images.hpp"

namespace simulator {
namespace {

constexpr u32 k_wrapper_magic = 0x466243b1;
constexpr u32 k_fat_magic = 0xba55ed50;

struct FatHeader {
  u32 magic;
  u16 version;
  u16 header_size;
  u64 size;
};

struct FatEntry {
  enum Kind : u16 { k_ptx = 1, k_cubin = 2 };
  enum Flag : u64 { k_lz4 = 0x2000, k_zstd = 0x8000, k_exact = 0x100000, k_family = 0x200000 };

  u16 kind;
  u16 version;
  u32 header_size;
  u64 size;
  u32 compressed_size;
  u32 unknown[2];
  u32 capability;
  u32 name[2];
  u64 flags;
  u64 reserved;
  u64 full_size;

  Target target() const {
    return {.is_ptx = kind == k_ptx,
            .capability = static_cast<int>(capability),
            .suffix = (flags & k_exact) != 0    ? 'a'
                      : (flags & k_family) != 0 ? 'f'
                                                : '\0'};
  }
};

std::string content_of(const char* place) {
  const auto entry = load<FatEntry>(place);
  const char* data = place + entry.header_size;
  if ((entry.flags & (FatEntry::k_lz4 | FatEntry::k_zstd)) == 0) {
    return {data, entry.size};
  }
  std::string full(entry.full_size, '\0');
  const u64 size = (entry.flags & FatEntry::k_zstd) != 0
                       ? ZSTD_decompress(full.data(), full.size(), data, entry.compressed_size)
                       : LZ4_decompress_safe(data, full.data(), entry.compressed_size, full.size());
  require(size == full.size(), CUDA_ERROR_INVALID_IMAGE, "the fat binary is damaged");
  return full;
}

const char* best_entry(const char* image, FatEntry::Kind kind, const Gpu& gpu) {
  const auto header = load<FatHeader>(image);
  const char* best = nullptr;
  const char* const end = image + header.header_size + header.size;
  for (const char* place = image + header.header_size; place < end;) {
    const auto entry = load<FatEntry>(place);
    if (entry.kind == kind && entry.target().runs_on(gpu) &&
        (best == nullptr || entry.capability > load<FatEntry>(best).capability)) {
      best = place;
    }
    place += entry.header_size + entry.size;
  }
  return best;
}

}  // namespace

bool is_fat_binary(const char* image) {
  return load<u32>(image) == k_wrapper_magic || load<u32>(image) == k_fat_magic;
}

Image read_fat_binary(const char* image, const Gpu& gpu) {
  image = load<u32>(image) == k_wrapper_magic ? load<const char*>(image + 8) : image;
  const char* cubin = best_entry(image, FatEntry::k_cubin, gpu);
  const char* ptx = best_entry(image, FatEntry::k_ptx, gpu);
  require(cubin != nullptr || ptx != nullptr, CUDA_ERROR_NO_BINARY_FOR_GPU,
          "no kernel image is available for execution on {}", gpu.name());
  return {.cubin =
              cubin != nullptr ? std::optional(read_cubin(content_of(cubin).data())) : std::nullopt,
          .ptx = ptx != nullptr ? content_of(ptx).c_str() : ""};
}

}  // namespace simulator
