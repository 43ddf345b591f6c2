#pragma once

#include <string>
#include <string_view>

#include "base/spool.hpp"
#include "cache/digest.hpp"

namespace opkiln::cache {

// One zstd frame that states its size.
std::string compress(std::string_view bytes);
std::size_t max_compressed_size(std::size_t size);

// Throws BadData, and allocates nothing for a frame that holds more than `limit` bytes.
std::string decompress(std::string_view frame, std::size_t limit);

// Calls its argument with each piece of some bytes.
using Pieces = std::function<void(const Sink&)>;

// In bounded memory, into one frame. Throws Error unless `plain` gives exactly `size` bytes.
void compress_pieces(const Pieces& plain, std::uint64_t size, const Sink& frame);

// In bounded memory. Throws BadData unless the frame holds what `expected` is the digest of, within
// `limit` bytes. `plain` may have been given some of them by then.
void decompress_checked(const Pieces& frame, std::size_t limit, const Digest& expected,
                        const Sink& plain = {});

}  // namespace opkiln::cache
