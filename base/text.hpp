// Words, lines, paths and environment variables.
#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace opkiln::inline base {

using Words = std::vector<std::string>;
using Environment = std::map<std::string, std::string, std::less<>>;

template <class Item>
void append(std::vector<Item>& items, const std::vector<Item>& more) {
  items.insert(items.end(), more.begin(), more.end());
}

template <class Item>
std::vector<Item> operator+(std::vector<Item> items, const std::vector<Item>& more) {
  append(items, more);
  return items;
}

// What `change` makes of each item.
template <class Items, class Change>
auto transformed(Items&& items, const Change& change) {
  std::vector<std::decay_t<decltype(std::invoke(change, *std::begin(items)))>> results;
  for (auto&& item : items) {
    results.push_back(std::invoke(change, item));
  }
  return results;
}

template <class Item, class Test>
std::vector<Item> filtered(std::vector<Item> items, const Test& is_kept) {
  std::erase_if(items, std::not_fn(is_kept));
  return items;
}

inline bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != text.npos;
}

// Leaves out empty pieces.
Words split(std::string_view text, std::string_view separators);
std::string_view trimmed(std::string_view text, std::string_view unwanted = " ");
std::string trimmed_end(std::string_view text, std::string_view unwanted);
std::string join(const Words& pieces, std::string_view separator);

// Splits at blanks, but for those in quotes or after a backslash. Nothing is expanded.
Words split_words(std::string_view text);

// A command line that can be pasted into a shell.
std::string quote_words(const Words& words);

// What follows the first `start`, up to the end of that line. Empty if there is none.
std::string rest_of_line(std::string_view text, std::string_view start);

void replace_all(std::string& text, std::string_view old, std::string_view fresh);
std::string_view without_byte_order_mark(std::string_view text);

// The candidate that takes the fewest edits to reach from `word`.
std::string nearest(std::string_view word, const Words& candidates);

// `path` as seen from `directory`. It keeps "..", which means something else behind a link.
std::string absolute(std::string_view path, std::string_view directory);
std::string parent_of(std::string_view path);
std::string name_of(std::string_view path);

// An empty variable counts as unset.
std::optional<std::string> variable(const Environment& environment, std::string_view name);

}  // namespace opkiln::inline base
