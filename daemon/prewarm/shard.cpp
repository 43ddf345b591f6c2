#include "daemon/prewarm/shard.hpp"

#include <charconv>

namespace opkiln::daemon {
namespace {

std::optional<std::uint32_t> whole_number(std::string_view text) {
  std::uint32_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  const bool is_whole = error == std::errc() && end == text.data() + text.size();
  return is_whole ? std::optional(number) : std::nullopt;
}

}  // namespace

std::uint32_t Shard::builder_of(std::uint64_t shard_key, int stalls) const {
  if (count == 1 || stalls > 1) {
    return index;
  }
  const std::uint64_t offset = stalls == 0 ? 0 : 1 + shard_key / count % (count - 1);
  return (shard_key + offset) % count;
}

std::optional<Shard> parse_shard(std::string_view text) {
  const size_t slash = text.find('/');
  const auto index = whole_number(text.substr(0, slash));
  const auto count = slash == text.npos ? std::nullopt : whole_number(text.substr(slash + 1));
  return index && count && *index < *count ? std::optional(Shard{*index, *count}) : std::nullopt;
}

}  // namespace opkiln::daemon
