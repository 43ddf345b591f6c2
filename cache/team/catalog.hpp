#pragma once

#include <cstdint>
#include <ctime>
#include <deque>
#include <set>
#include <string>
#include <string_view>

#include "cache/signed_record.hpp"

namespace opkiln::cache {

// Records of one key: the one in a slot, or in an index those of all the slots read so far.
struct Catalog {
  static constexpr std::uint64_t k_max_holes = 256;

  std::uint64_t next_slot = 0;
  std::set<std::uint64_t> holes;     // Slots before next_slot that were taken, but still empty.
  std::deque<SignedRecord> records;  // Oldest first.

  // Not encoded.
  std::time_t modified = 0;
  bool is_readable = true;

  // Drops the oldest records to stay within the limits.
  void add(SignedRecord record);
  void skip_slot();

  // Compressed. Decoding throws BadData.
  std::string encode() const;
  static Catalog decode(std::string_view compressed);
};

}  // namespace opkiln::cache
