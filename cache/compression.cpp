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

int level_for(std::uint64_t size) { return size > (16 << 20) ? 1 : ZSTD_CLEVEL_DEFAULT; }

std::size_t checked(std::size_t result) {
  if (ZSTD_isError(result) != 0) {
    fail("cannot compress: {}", ZSTD_getErrorName(result));
  }
  return result;
}

}  // namespace

std::string compress(std::string_view bytes) {
  // Not zeroed, so only the pages that zstd writes count against memory.
  const std::size_t capacity = max_compressed_size(bytes.size());
  const auto buffer = std::make_unique_for_overwrite<char[]>(capacity);
  return {buffer.get(), checked(ZSTD_compress(buffer.get(), capacity, bytes.data(), bytes.size(),
                                              level_for(bytes.size())))};
}

void compress_pieces(const Pieces& plain, std::uint64_t size, const Sink& frame) {
  const std::unique_ptr<ZSTD_CCtx, std::size_t (*)(ZSTD_CCtx*)> context(ZSTD_createCCtx(),
                                                                        ZSTD_freeCCtx);
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_compressionLevel, level_for(size));
  ZSTD_CCtx_setPledgedSrcSize(context.get(), size);
  std::string buffer(ZSTD_CStreamOutSize(), '\0');
  const auto feed = [&](std::string_view piece, ZSTD_EndDirective step) {
    ZSTD_inBuffer input{piece.data(), piece.size(), 0};
    for (bool has_more = true; has_more;) {
      ZSTD_outBuffer output{buffer.data(), buffer.size(), 0};
      const std::size_t unsent =
          checked(ZSTD_compressStream2(context.get(), &output, &input, step));
      frame({buffer.data(), output.pos});
      has_more = step == ZSTD_e_end ? unsent > 0 : input.pos < input.size;
    }
  };
  feed({}, ZSTD_e_continue);  // Or zstd would take an input that ends at once for the whole.
  plain([&](std::string_view piece) { feed(piece, ZSTD_e_continue); });
  feed({}, ZSTD_e_end);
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
