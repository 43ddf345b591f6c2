// docs/limits.md states these.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "client/error.hpp"

namespace opkiln::client {

constexpr std::size_t k_max_message_bytes = std::size_t{1} << 30;
constexpr std::size_t k_max_packed_items = 2'000'000;  // In each part of a message.
constexpr std::size_t k_max_source_bytes = std::size_t{64} << 20;

inline void check_source_size(std::string_view name, std::uint64_t bytes) {
  if (bytes > k_max_source_bytes) {
    fail("{} is over the limit of {} MiB for a source file. Split it.", name,
         k_max_source_bytes >> 20);
  }
}

}  // namespace opkiln::client
