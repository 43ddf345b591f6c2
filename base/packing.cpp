#include "base/packing.hpp"

#include "base/error.hpp"

namespace opkiln::inline base {
namespace {

constexpr std::uint64_t k_most_packed_items = 2'000'000;

// MessagePack has a run of tags for each kind: one that holds a small value itself, and others that
// are followed by 1, 2, 4 or 8 bytes.
struct PackedForm {
  PackedTag kind;
  std::uint8_t first;
  std::uint8_t last;
  int first_width;
};

constexpr PackedForm k_packed_forms[] = {
    {PackedTag::integer, 0x00, 0x7f, 0}, {PackedTag::integer, 0xe0, 0xff, 0},
    {PackedTag::integer, 0xcc, 0xcf, 1}, {PackedTag::integer, 0xd0, 0xd3, 1},
    {PackedTag::real, 0xca, 0xcb, 4},    {PackedTag::text, 0xa0, 0xbf, 0},
    {PackedTag::text, 0xd9, 0xdb, 1},    {PackedTag::array, 0x90, 0x9f, 0},
    {PackedTag::array, 0xdc, 0xdd, 2},   {PackedTag::map, 0x80, 0x8f, 0},
    {PackedTag::map, 0xde, 0xdf, 2}};

}  // namespace

void require_packed(bool holds) {
  if (!holds) {
    fail<BadData>("opkiln cannot decode its own data. Reinstall it.");
  }
}

void pack_head(std::string& bytes, PackedTag tag, std::uint64_t value) {
  bytes += static_cast<char>(tag);
  for (int left = tag < PackedTag::real ? 0 : tag < PackedTag::text ? 8 : 4; left-- > 0;) {
    bytes += static_cast<char>(value >> 8 * left);
  }
}

bool unpack_tag(std::string_view& bytes, PackedTag tag) {
  const bool is_next = bytes.starts_with(static_cast<char>(tag));
  bytes.remove_prefix(is_next ? 1 : 0);
  return is_next;
}

std::uint64_t unpack_head(std::string_view& bytes, PackedTag tag) {
  require_packed(!bytes.empty());
  const std::uint8_t first = bytes[0];
  const auto* form = std::ranges::find_if(k_packed_forms, [&](const PackedForm& each) {
    return each.kind == tag && first >= each.first && first <= each.last;
  });
  require_packed(form != std::end(k_packed_forms));
  const size_t width = form->first_width == 0 ? 0 : form->first_width << (first - form->first);
  require_packed(width < bytes.size());
  std::uint64_t value = width == 0 ? first - form->first : 0;
  if (form->first == 0xe0 || (form->first == 0xd0 && (bytes[1] & 0x80) != 0)) {
    value -= width == 0 ? 32 : 1;  // It is negative.
  }
  for (const std::uint8_t byte : bytes.substr(1, width)) {
    value = value << 8 | byte;
  }
  bytes.remove_prefix(1 + width);
  if (tag >= PackedTag::array && value > k_most_packed_items) {
    fail("a message is over the limit of {} items. Use fewer flags, defines or functions.",
         k_most_packed_items);
  }
  require_packed(tag < PackedTag::text || value <= bytes.size());
  const auto narrow = std::bit_cast<float>(static_cast<std::uint32_t>(value));
  return first == 0xca ? std::bit_cast<std::uint64_t>(double{narrow}) : value;
}

}  // namespace opkiln::inline base
