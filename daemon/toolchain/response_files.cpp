// Files of more options, read as each compiler reads them.
#include "base/error.hpp"
#include "base/file_stamps.hpp"
#include "client/protocol/limits.hpp"
#include "daemon/inputs/inputs.hpp"
#include "daemon/toolchain/flags.hpp"

namespace opkiln::daemon {
namespace {

// Releases of gcc and Clang disagree on a backslash in quotes or at a line's end, and on empty
// words.
std::optional<Words> split_gnu_file(std::string_view text) {
  char quote = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (c == '\\') {
      const char next = ++at < text.size() ? text[at] : '\n';
      if (quote == '\'' || next == '\n' || next == '\r' ||
          (quote == '"' && next != '"' && next != '\\')) {
        return std::nullopt;
      }
    } else if (quote == 0 ? c == '"' || c == '\'' : c == quote) {
      quote = quote == 0 ? c : '\0';
    }
  }
  const Words words = split_words(text);
  return quote == 0 && std::ranges::count(words, "") == 0 ? std::optional(words) : std::nullopt;
}

// nvcc drops double quotes and keeps single ones. It reads backslashes twice over.
std::optional<Words> split_nvcc_file(std::string_view text) {
  Words words = split_outside_quotes(text, " \t\r\n");
  for (std::string& word : words) {
    if (contains(word, "\\") || (contains(word, "\"") && contains(word, ",")) ||
        std::ranges::count(word, '"') % 2 != 0) {
      return std::nullopt;
    }
    std::erase(word, '"');
  }
  return words;
}

std::optional<Words> read_response_file(const std::string& path, Dialect dialect) {
  // Reading one that never ends gives the error for a file over the limit.
  const bool is_endless = path == "/dev/zero" || path == "/dev/urandom" || path == "/dev/random";
  if (!is_endless && (is_per_process(path) || !file_stamp(path))) {
    return std::nullopt;
  }
  const std::string text = client::read_source(path);
  if (text.find_first_of(std::string_view("\0\f\v", 3)) != text.npos ||
      without_byte_order_mark(text) != text) {
    return std::nullopt;
  }
  return dialect == Dialect::gnu ? split_gnu_file(text) : split_nvcc_file(text);
}

}  // namespace

Words expand_response_files(const Words& words, Dialect dialect, const std::string& directory,
                            int depth) {
  constexpr int k_deepest = 16;
  Words expanded;
  const auto expand = [&](const Words& files, const Words& as_given) {
    if (depth == k_deepest) {
      fail("the response file {} includes itself.", files.at(0));
    }
    Words inner;
    for (const std::string& file : files) {
      const auto read = read_response_file(absolute(file, directory), dialect);
      if (!read) {
        return append(expanded, as_given);
      }
      append(inner, *read);
    }
    append(expanded, expand_response_files(inner, dialect, directory, depth + 1));
  };
  if (dialect == Dialect::gnu) {
    // This comes before any option is read, so a file may also stand for a value.
    for (const std::string& word : words) {
      word.starts_with('@') ? expand({word.substr(1)}, {word}) : expanded.push_back(word);
    }
    return expanded;
  }
  for (const Flag& flag : parse_flags(words, dialect)) {
    const bool is_own = flag.effect == Effect::response_file && !flag.words[0].starts_with('@') &&
                        flag.value->find_first_not_of(',') != std::string::npos;
    is_own ? expand(split(*flag.value, ","), flag.words) : append(expanded, flag.words);
  }
  return expanded;
}

}  // namespace opkiln::daemon
