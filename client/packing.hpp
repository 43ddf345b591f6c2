// Structs as MessagePack arrays of their members. This header is slow to compile: include it only
// in the files that define encode and decode functions.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>

// Lists the members of `Type` in their stored order, as in OPKILN_PACKED(Point, it.x, it.y).
// Use it in the type's namespace.
#define OPKILN_PACKED(Type, ...)                                                   \
  [[maybe_unused]] static void to_json(nlohmann::json& packed, const Type& it) {   \
    ::opkiln::client::pack_members(packed, __VA_ARGS__);                           \
  }                                                                                \
  [[maybe_unused]] static void from_json(const nlohmann::json& packed, Type& it) { \
    ::opkiln::client::unpack_members(packed, __VA_ARGS__);                         \
  }

namespace opkiln::client {

template <class T>
nlohmann::json pack_member(const T& member) {
  return member;
}

template <class T>
nlohmann::json pack_member(const std::optional<T>& member) {
  return member ? nlohmann::json::array({nlohmann::json(*member)}) : nlohmann::json();
}

[[noreturn]] void refuse_packed(std::string_view cause);

// The library would also cast a float, which is undefined if it is out of range.
template <class T>
T unpack_integer(const nlohmann::json& packed) {
  if (packed.is_number_float()) {
    refuse_packed("an integer is a float");
  }
  return packed.get<T>();
}

template <class T>
void unpack_member(const nlohmann::json& packed, T& member) {
  if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
    member = unpack_integer<T>(packed);
  } else {
    packed.get_to(member);
  }
}

template <class T>
void unpack_member(const nlohmann::json& packed, std::optional<T>& member) {
  if (!packed.is_null()) {
    unpack_member(packed.at(0), member.emplace());
  }
}

template <class... Members>
void pack_members(nlohmann::json& packed, const Members&... members) {
  (packed.push_back(pack_member(members)), ...);
}

template <class... Members>
void unpack_members(const nlohmann::json& packed, Members&... members) {
  size_t index = 0;
  (unpack_member(packed.at(index++), members), ...);
}

// Throws Error for what is malformed, nested too deep or has too many items.
nlohmann::json parse_packed(std::string_view bytes);
std::string write_packed(const nlohmann::json& value);

template <class T>
T unpack(std::string_view bytes) {
  try {
    return parse_packed(bytes).get<T>();
  } catch (const nlohmann::json::exception& error) {
    refuse_packed(error.what());
  }
}

}  // namespace opkiln::client
