// Sizes are those before compression. docs/reference.md states them all.
#pragma once

#include <cstddef>
#include <cstdint>

namespace opkiln::cache {

inline constexpr std::size_t k_max_artifact_size = std::size_t{8} << 30;
inline constexpr std::size_t k_max_artifact_size_before_version_3 = std::size_t{512} << 20;
inline constexpr std::size_t k_max_record_size = std::size_t{16} << 20;
inline constexpr std::size_t k_max_catalog_size = std::size_t{64} << 20;
inline constexpr std::uint64_t k_max_bundle_size = std::uint64_t{16} << 30;

// A lookup ranks every record of its key, and each edit of a header adds one.
inline constexpr std::size_t k_max_records_per_key = 256;
inline constexpr std::size_t k_max_header_sets = 8;  // Per key, toolchain and target.

inline constexpr std::size_t k_transfers_at_once = 32;

// How many records of its op a miss is compared with, to explain it.
inline constexpr std::size_t k_max_records_of_op = 1024;

}  // namespace opkiln::cache
