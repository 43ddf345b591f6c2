#pragma once

#include <string>
#include <string_view>

#include "cache/digest.hpp"

namespace opkiln::cache {

// One zstd frame that states its size.
std::string compress(std::string_view bytes);
std::size_t max_compressed_size(std::size_t size);

// Both throw BadData, and allocate nothing for a frame that holds more than `limit` bytes.
std::string decompress(std::string_view frame, std::size_t limit);
std::string decompress_checked(std::string_view frame, std::size_t limit, const Digest& expected);

}  // namespace opkiln::cache
