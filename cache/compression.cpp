#include "cache/compression.hpp"

#include <zstd.h>

#include <memory>

#include "base/error.hpp"

namespace opkiln::cache {

std::string compress(std::string_view bytes) {
  // Not zeroed, so only the pages that zstd writes count against memory.
  const std::size_t capacity = max_compressed_size(bytes.size());
  const auto buffer = std::make_unique_for_overwrite<char[]>(capacity);
  const int level = bytes.size() > (16 << 20) ? 1 : ZSTD_CLEVEL_DEFAULT;
  const std::size_t size = ZSTD_compress(buffer.get(), capacity, bytes.data(), bytes.size(), level);
  if (ZSTD_isError(size) != 0) {
    fail("cannot compress: {}", ZSTD_getErrorName(size));
  }
  return {buffer.get(), size};
}

std::size_t max_compressed_size(std::size_t size) { return ZSTD_compressBound(size); }

std::string decompress(std::string_view frame, std::size_t limit) {
  const auto size = ZSTD_getFrameContentSize(frame.data(), frame.size());
  if (size == ZSTD_CONTENTSIZE_ERROR || size == ZSTD_CONTENTSIZE_UNKNOWN) {
    fail<BadData>("it is not a zstd frame of known size");
  }
  if (size > limit) {
    fail<BadData>("it holds {} bytes, over the limit of {}", size, limit);
  }
  thread_local const std::unique_ptr<ZSTD_DCtx, std::size_t (*)(ZSTD_DCtx*)> context(
      ZSTD_createDCtx(), ZSTD_freeDCtx);
  std::string bytes(size, '\0');
  if (ZSTD_decompressDCtx(context.get(), bytes.data(), size, frame.data(), frame.size()) != size) {
    fail<BadData>("it is cut short or damaged");
  }
  return bytes;
}

std::string decompress_checked(std::string_view frame, std::size_t limit, const Digest& expected) {
  std::string bytes = decompress(frame, limit);
  if (Digest::of(bytes) != expected) {
    fail<BadData>("it does not match its digest");
  }
  return bytes;
}

}  // namespace opkiln::cache
