#include "daemon/recipes/merge/tokens.hpp"

#include <charconv>

namespace opkiln::daemon {
namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }

bool is_word_character(char c) {
  return is_digit(c) || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_' || c == '$' ||
         c == '\\' || static_cast<unsigned char>(c) >= 0x80;
}

size_t end_of_word(std::string_view text, size_t at) {
  while (at < text.size() && is_word_character(text[at])) {
    ++at;
  }
  return at;
}

size_t end_of_number(std::string_view text, size_t at) {
  while (at < text.size() &&
         (is_word_character(text[at]) || text[at] == '.' || text[at] == '\'' ||
          ((text[at] == '+' || text[at] == '-') && contains("eEpP", text.substr(at - 1, 1))))) {
    ++at;
  }
  return at;
}

// With its suffix.
size_t end_of_quoted(std::string_view text, size_t quote) {
  if (quote > 0 && text[quote] == '"' && text[quote - 1] == 'R') {
    const std::string_view delimiter = text.substr(quote + 1, text.find('(', quote) - quote - 1);
    if (const size_t end = text.find(fmt::format("){}\"", delimiter), quote); end != text.npos) {
      return end_of_word(text, end + delimiter.size() + 2);
    }
  }
  for (size_t at = quote + 1; at < text.size() && text[at] != '\n'; ++at) {
    if (text[at] == text[quote]) {
      return end_of_word(text, at + 1);
    }
    at += text[at] == '\\' ? 1 : 0;
  }
  fail<Unmergeable>("a literal does not end");
}

// Only those are joined whose parts would be taken for brackets, colons or an initialiser's start.
size_t punctuation_size(std::string_view rest) {
  const std::string_view two = rest.substr(0, 2);
  if (two.size() < 2 || !contains(":>=<&|.", two.substr(1))) {
    return 1;
  }
  return rest.starts_with("...") ? 3 : is_one_of(two, " :: -> << <= >= == != && || ") ? 2 : 1;
}

Token first_token(std::string_view rest) {
  const auto is_quote = [&](size_t at) {
    return at < rest.size() && (rest[at] == '"' || rest[at] == '\'');
  };
  if (is_digit(rest[0]) || (rest[0] == '.' && rest.size() > 1 && is_digit(rest[1]))) {
    return {.text = rest.substr(0, end_of_number(rest, 1)), .kind = Token::literal};
  }
  const size_t end = end_of_word(rest, 0);
  if (is_quote(end) && (end == 0 || is_one_of(rest.substr(0, end), " L u U u8 R LR uR UR u8R "))) {
    return {.text = rest.substr(0, end_of_quoted(rest, end)), .kind = Token::literal};
  }
  return end > 0
             ? Token{.text = rest.substr(0, end)}
             : Token{.text = rest.substr(0, punctuation_size(rest)), .kind = Token::punctuation};
}

std::uint16_t position_among(Words& files, std::string_view file) {
  const auto found = std::ranges::find(files, file);
  const auto position = static_cast<std::uint16_t>(found - files.begin());
  if (found == files.end()) {
    files.emplace_back(file);
  }
  return position;
}

}  // namespace

std::optional<LineMarker> read_line_marker(std::string_view line) {
  const size_t first = line.find('"');
  const size_t last = line.rfind('"');
  if (!line.starts_with("# ") || first == last || !is_digit(line[2])) {
    return std::nullopt;
  }
  const std::string_view flags = line.substr(last + 1);
  LineMarker marker{0, line.substr(first + 1, last - first - 1), flags.starts_with(" 1"),
                    flags.starts_with(" 2")};
  std::from_chars(&line[2], &line[first], marker.line);
  return marker;
}

std::vector<Token> tokenize(std::string_view text, Words* files) {
  std::vector<Token> tokens;
  std::uint32_t line = 1;
  std::uint16_t file = 0;
  bool is_attached = false;
  bool is_in_pragma = false;
  while (!text.empty()) {
    if (text[0] == '\n' || text[0] == ' ' || (text[0] >= '\t' && text[0] <= '\r')) {
      if (text[0] == '\n' && std::exchange(is_in_pragma, false)) {
        tokens.push_back({"\n", line, file, Token::pragma_end});
      }
      line += text[0] == '\n' ? 1 : 0;
      is_attached = false;
      text.remove_prefix(1);
    } else if (text.starts_with("#pragma")) {
      tokens.push_back({text.substr(0, 7), line, file, Token::pragma_start});
      is_in_pragma = true;
      text.remove_prefix(7);
    } else if (text[0] == '#') {
      const std::string_view directive = text.substr(0, text.find('\n'));
      if (const auto marker = read_line_marker(directive)) {
        line = marker->line - 1;
        file = files != nullptr ? position_among(*files, marker->file) : 0;
      } else if (!directive.starts_with("#include")) {
        fail<Unmergeable>("it has the line {}", directive);
      }
      text.remove_prefix(directive.size());
    } else {
      const Token token = first_token(text);
      tokens.push_back({token.text, line, file, token.kind, std::exchange(is_attached, true)});
      line += token.kind == Token::literal ? std::ranges::count(token.text, '\n') : 0;
      text.remove_prefix(token.text.size());
    }
  }
  return tokens;
}

Hash combined(Hash first, Hash second) {
  const Hash both[] = {first, second};
  return hash_of(std::string_view(reinterpret_cast<const char*>(both), sizeof both));
}

// Blanks matter only where two signs could be one operator.
Hash hash_of(Tokens tokens) {
  std::string text;
  bool follows_operator = false;
  for (const Token& token : tokens) {
    const bool is_operator =
        token.kind == Token::punctuation && contains("+-*/%^&|<>=.", token.text.substr(0, 1));
    text += follows_operator && is_operator && token.is_attached ? "" : " ";
    text += token.text;
    follows_operator = is_operator;
  }
  return hash_of(text);
}

bool has_token(Tokens tokens, std::string_view text) {
  return std::ranges::find(tokens, text, &Token::text) != tokens.end();
}

bool is_one_of(std::string_view word, std::string_view words) {
  for (size_t at = 0; !word.empty() && (at = words.find(word, at + 1)) != words.npos;) {
    if (words[at - 1] == ' ' && words[at + word.size()] == ' ') {
      return true;
    }
  }
  return false;
}

}  // namespace opkiln::daemon
