#include "base/text.hpp"

#include <cctype>
#include <filesystem>
#include <numeric>
#include <utility>

namespace opkiln::inline base {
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

Words split(std::string_view text, std::string_view separators) {
  Words pieces;
  for (size_t start = text.find_first_not_of(separators); start != std::string_view::npos;) {
    const size_t end = text.find_first_of(separators, start);
    pieces.emplace_back(text.substr(start, end - start));
    start = text.find_first_not_of(separators, end);
  }
  return pieces;
}

std::string_view trimmed(std::string_view text, std::string_view unwanted) {
  text.remove_prefix(std::min(text.find_first_not_of(unwanted), text.size()));
  return text.substr(0, text.find_last_not_of(unwanted) + 1);
}

std::string trimmed_end(std::string_view text, std::string_view unwanted) {
  return std::string(text.substr(0, text.find_last_not_of(unwanted) + 1));
}

std::string join(const Words& pieces, std::string_view separator) {
  std::string text;
  for (size_t index = 0; index < pieces.size(); ++index) {
    text.append(index == 0 ? "" : separator).append(pieces[index]);
  }
  return text;
}

Words split_words(std::string_view text) {
  Words words;
  bool in_word = false;
  char quote = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (quote == 0 && std::isspace(static_cast<unsigned char>(c))) {
      in_word = false;
      continue;
    }
    if (!std::exchange(in_word, true)) {
      words.emplace_back();
    }
    if (c == '\\' && quote != '\'' && at + 1 < text.size()) {
      words.back() += text[++at];
    } else if (quote == 0 ? c == '"' || c == '\'' : c == quote) {
      quote = quote == 0 ? c : '\0';
    } else {
      words.back() += c;
    }
  }
  return words;
}

std::string quote_words(const Words& words) {
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) || std::string_view("%+,-./:=@_").find(c) != std::string_view::npos;
  };
  Words quoted = words;
  for (std::string& word : quoted) {
    if (std::ranges::any_of(word, [](unsigned char c) { return c >= 0x80; })) {
      // Python shows a byte that is no UTF-8 as \xe9, which a shell reads back in these quotes.
      replace_all(word, "\\", "\\\\");
      replace_all(word, "'", "\\'");
      word = "$'" + word + "'";
    } else if (word.empty() || !std::ranges::all_of(word, is_plain)) {
      replace_all(word, "'", "'\\''");
      word = "'" + word + "'";
    }
  }
  return join(quoted, " ");
}

void replace_all(std::string& text, std::string_view old, std::string_view fresh) {
  std::string replaced;
  size_t done = 0;
  for (size_t at = 0; (at = text.find(old, done)) != text.npos; done = at + old.size()) {
    replaced.append(text, done, at - done).append(fresh);
  }
  text.replace(0, done, replaced);
}

std::string_view without_byte_order_mark(std::string_view text) {
  return text.substr(text.starts_with("\xef\xbb\xbf") ? 3 : 0);
}

std::string rest_of_line(std::string_view text, std::string_view start) {
  const size_t found = text.find(start);
  text.remove_prefix(found == std::string_view::npos ? text.size() : found + start.size());
  return std::string(text.substr(0, text.find('\n')));
}

std::string nearest(std::string_view word, const Words& candidates) {
  return *std::ranges::min_element(
      candidates, {}, [&](const std::string& candidate) { return edit_distance(word, candidate); });
}

std::string absolute(std::string_view path, std::string_view directory) {
  const std::string whole = std::filesystem::path(directory) / path;
  Words parts = split(whole, "/");
  std::erase(parts, ".");
  return (whole.starts_with('/') ? "/" : "") + join(parts, "/");
}

std::string parent_of(std::string_view path) { return std::filesystem::path(path).parent_path(); }

std::string name_of(std::string_view path) { return std::filesystem::path(path).filename(); }

std::optional<std::string> variable(const Environment& environment, std::string_view name) {
  const auto found = environment.find(name);
  return found == environment.end() || found->second.empty() ? std::nullopt
                                                             : std::optional(found->second);
}

}  // namespace opkiln::inline base
