#include "client/text.hpp"

#include <algorithm>
#include <filesystem>
#include <numeric>

namespace opkiln::client {
namespace {

size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t column = 1; column < row.size(); ++column) {
      const size_t replaced = diagonal + (letter == to[column - 1] ? 0 : 1);
      diagonal = row[column];
      row[column] = std::min({replaced, row[column] + 1, row[column - 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

std::vector<std::string> split(std::string_view text, std::string_view separators) {
  std::vector<std::string> pieces;
  for (size_t start = text.find_first_not_of(separators); start != std::string_view::npos;) {
    const size_t end = text.find_first_of(separators, start);
    pieces.emplace_back(text.substr(start, end - start));
    start = text.find_first_not_of(separators, end);
  }
  return pieces;
}

std::string join(const std::vector<std::string>& pieces, std::string_view separator) {
  std::string text;
  for (size_t index = 0; index < pieces.size(); ++index) {
    text.append(index == 0 ? "" : separator).append(pieces[index]);
  }
  return text;
}

std::string rest_of_line(std::string_view text, std::string_view start) {
  const size_t found = text.find(start);
  text.remove_prefix(found == std::string_view::npos ? text.size() : found + start.size());
  return std::string(text.substr(0, text.find('\n')));
}

std::string nearest(std::string_view word, const std::vector<std::string>& candidates) {
  return *std::ranges::min_element(
      candidates, {}, [&](const std::string& candidate) { return edit_distance(word, candidate); });
}

std::string absolute(std::string_view path, std::string_view directory) {
  std::filesystem::path result;
  for (const auto& part : std::filesystem::path(directory) / path) {
    if (!part.empty() && part != ".") {
      result /= part;
    }
  }
  return result;
}

std::string parent_of(std::string_view path) { return std::filesystem::path(path).parent_path(); }

std::string name_of(std::string_view path) { return std::filesystem::path(path).filename(); }

}  // namespace opkiln::client
