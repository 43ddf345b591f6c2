#include "cache/compression.hpp"

#include <zstd.h>

#include <memory>
#include <utility>

#include "base/error.hpp"

namespace opkiln::cache {
namespace {

std::size_t stated_size(std::string_view frame, std::size_t limit) {
  const auto size = ZSTD_getFrameContentSize(frame.data(), frame.size());
  if (size == ZSTD_CONTENTSIZE_ERROR || size == ZSTD_CONTENTSIZE_UNKNOWN) {
    fail<BadData>("it is not a zstd frame of known size");
  }
  if (size > limit) {
    fail<BadData>("it holds {} bytes, over the limit of {}", size, limit);
  }
  return size;
}

}  // namespace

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
  const std::size_t size = stated_size(frame, limit);
  std::string bytes(size, '\0');
  if (ZSTD_decompress(bytes.data(), size, frame.data(), frame.size()) != size) {
    fail<BadData>("it is cut short or damaged");
  }
  return bytes;
}

void decompress_checked(const Pieces& frame, std::size_t limit, const Digest& expected,
                        const Sink& plain) {
  const std::unique_ptr<ZSTD_DCtx, std::size_t (*)(ZSTD_DCtx*)> context(ZSTD_createDCtx(),
                                                                        ZSTD_freeDCtx);
  const std::size_t capacity = std::min(limit + 1, ZSTD_DStreamOutSize());
  const auto buffer = std::make_unique_for_overwrite<char[]>(capacity);
  Hasher hasher;
  std::size_t size = 0;
  std::size_t unfinished = 1;
  bool is_first = true;
  frame([&](std::string_view piece) {
    if (std::exchange(is_first, false)) {
      limit = stated_size(piece, limit);
    }
    ZSTD_inBuffer input{piece.data(), piece.size(), 0};
    // zstd holds back a frame's last byte until all of its output has been taken.
    while (input.pos < input.size) {
      ZSTD_outBuffer output{buffer.get(), capacity, 0};
      unfinished = ZSTD_decompressStream(context.get(), &output, &input);
      if (ZSTD_isError(unfinished) != 0) {
        fail<BadData>("it is cut short or damaged");
      }
      size += output.pos;
      if (size > limit) {
        fail<BadData>("it holds more than the {} bytes that it states", limit);
      }
      hasher.add({buffer.get(), output.pos});
      if (plain) {
        plain({buffer.get(), output.pos});
      }
    }
  });
  if (unfinished != 0) {
    fail<BadData>("it is cut short or damaged");
  }
  if (hasher.finish() != expected) {
    fail<BadData>("it does not match its digest");
  }
}

}  // namespace opkiln::cache
