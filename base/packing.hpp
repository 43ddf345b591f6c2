// Structs as MessagePack arrays of their fields. An optional is nil or an array of one item, and a
// variant is nil or an array of its index and value.
#pragma once

#include <bit>
#include <cstdint>
#include <tuple>
#include <variant>

#include "base/text.hpp"

// Inside a struct, lists its fields in their stored order.
#define OPKILN_FIELDS(...)                              \
  auto fields() { return std::tie(__VA_ARGS__); }       \
  auto fields() const { return std::tie(__VA_ARGS__); } \
  static Words field_names() { return split(#__VA_ARGS__, ", "); }

namespace opkiln::inline base {

template <class Struct>
void for_each_named_field(Struct& whole, auto&& visit) {
  const Words names = Struct::field_names();
  auto name = names.begin();
  std::apply([&](auto&... field) { (visit(*name++, field), ...); }, whole.fields());
}

// A struct that cannot list its own fields has an overload of this.
auto fields_of(auto& whole) -> decltype(whole.fields()) { return whole.fields(); }

// The tags of the widest forms, which are the only ones that we write.
enum class PackedTag : std::uint8_t {
  nil = 0xc0,
  no = 0xc2,
  yes = 0xc3,
  real = 0xcb,
  integer = 0xd3,
  text = 0xdb,
  array = 0xdd,
  map = 0xdf,
};

void pack_head(std::string& bytes, PackedTag tag, std::uint64_t value = 0);

// Takes the tag and its number off `bytes`, whatever their width. Throws BadData for another tag.
std::uint64_t unpack_head(std::string_view& bytes, PackedTag tag);
bool unpack_tag(std::string_view& bytes, PackedTag tag);
void require_packed(bool holds);

template <class T>
void pack_into(std::string& bytes, const T& value) {
  const auto pack_all = [&](const auto&... items) {
    pack_head(bytes, PackedTag::array, sizeof...(items));
    (pack_into(bytes, items), ...);
  };
  if constexpr (std::is_same_v<T, bool>) {
    pack_head(bytes, value ? PackedTag::yes : PackedTag::no);
  } else if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
    pack_head(bytes, PackedTag::integer, static_cast<std::uint64_t>(value));
  } else if constexpr (std::is_same_v<T, double>) {
    pack_head(bytes, PackedTag::real, std::bit_cast<std::uint64_t>(value));
  } else if constexpr (std::is_same_v<T, std::string>) {
    pack_head(bytes, PackedTag::text, value.size());
    bytes += value;
  } else if constexpr (requires { typename T::mapped_type; }) {
    pack_head(bytes, PackedTag::map, value.size());
    for (const auto& [name, item] : value) {
      pack_into(bytes, name);
      pack_into(bytes, item);
    }
  } else if constexpr (requires { value.size(); }) {
    pack_head(bytes, PackedTag::array, value.size());
    std::ranges::for_each(value, [&](const auto& item) { pack_into(bytes, item); });
  } else if constexpr (requires { value.has_value(); }) {
    value ? pack_all(*value) : pack_head(bytes, PackedTag::nil);
  } else if constexpr (requires { value.index(); }) {
    value.index() == 0 ? pack_head(bytes, PackedTag::nil)
                       : std::visit([&](auto& held) { pack_all(value.index(), held); }, value);
  } else if constexpr (!std::is_same_v<T, std::monostate>) {
    std::apply(pack_all, fields_of(value));
  }
}

template <class T>
void unpack_into(std::string_view& bytes, T& value) {
  const auto unpack_all = [&](auto&... items) {
    require_packed(unpack_head(bytes, PackedTag::array) == sizeof...(items));
    (unpack_into(bytes, items), ...);
  };
  if constexpr (std::is_same_v<T, bool>) {
    value = unpack_tag(bytes, PackedTag::yes);
    require_packed(value || unpack_tag(bytes, PackedTag::no));
  } else if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
    value = static_cast<T>(unpack_head(bytes, PackedTag::integer));
  } else if constexpr (std::is_same_v<T, double>) {
    value = std::bit_cast<double>(unpack_head(bytes, PackedTag::real));
  } else if constexpr (std::is_same_v<T, std::string>) {
    const std::uint64_t size = unpack_head(bytes, PackedTag::text);
    value = bytes.substr(0, size);
    bytes.remove_prefix(size);
  } else if constexpr (requires { typename T::mapped_type; }) {
    for (auto left = unpack_head(bytes, PackedTag::map); left > 0; --left) {
      std::string name;
      unpack_into(bytes, name);
      unpack_into(bytes, value[name]);
    }
  } else if constexpr (requires { value.size(); }) {
    for (auto left = unpack_head(bytes, PackedTag::array); left > 0; --left) {
      unpack_into(bytes, value.emplace_back());
    }
  } else if constexpr (requires { value.has_value(); }) {
    unpack_tag(bytes, PackedTag::nil) ? void() : unpack_all(value.emplace());
  } else if constexpr (requires { value.index(); }) {
    if (!unpack_tag(bytes, PackedTag::nil)) {
      require_packed(unpack_head(bytes, PackedTag::array) == 2);
      const std::uint64_t index = unpack_head(bytes, PackedTag::integer);
      [&]<size_t... k>(std::index_sequence<k...>) {
        require_packed(
            ((index == k && (unpack_into(bytes, value.template emplace<k>()), 1)) || ...));
      }(std::make_index_sequence<std::variant_size_v<T>>());
    }
  } else if constexpr (!std::is_same_v<T, std::monostate>) {
    std::apply(unpack_all, fields_of(value));
  }
}

template <class T>
std::string pack(const T& value) {
  std::string bytes;
  pack_into(bytes, value);
  return bytes;
}

// Throws BadData.
template <class T>
T unpack(std::string_view bytes) {
  T value{};
  unpack_into(bytes, value);
  require_packed(bytes.empty());
  return value;
}

}  // namespace opkiln::inline base
