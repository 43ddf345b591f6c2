// One of several processes that prewarm the same matrix. They meet only in the team store.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace opkiln::daemon {

struct Shard {
  std::uint32_t index = 0;
  std::uint32_t count = 1;

  // Who builds a batch after `stalls` deadlines have passed without it: its owner, then one other,
  // so that a dead task's share is spread and still built once, then everyone.
  std::uint32_t builder_of(std::uint64_t shard_key, int stalls) const;
};

// "0/3". Nothing if it is not of that form, or out of range.
std::optional<Shard> parse_shard(std::string_view text);

}  // namespace opkiln::daemon
