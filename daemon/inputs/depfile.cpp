#include "daemon/inputs/depfile.hpp"

#include <utility>

namespace opkiln::daemon {

Words depfile_words(std::string_view text) {
  Words words;
  std::string word;
  const auto end_word = [&] {
    if (!word.empty() && word != "-" && word != "<stdin>") {
      words.push_back(word);
    }
    word.clear();
  };
  text.remove_prefix(std::min(text.size(), text.find(": ") + 1));
  for (size_t at = 0; at < text.size(); ++at) {
    const std::string_view pair = text.substr(at, 2);
    if (pair == "\\ " || pair == "\\\t" || pair == "\\#" || pair == "$$") {
      word += text[++at];
    } else if (pair == "\\\n" || text[at] == ' ' || text[at] == '\n') {
      end_word();
    } else {
      word += text[at];
    }
  }
  end_word();
  return words;
}

Words parse_depfile(std::string_view text, const std::string& directory) {
  return transformed(depfile_words(text), [&](auto& path) { return absolute(path, directory); });
}

std::string quoted_for_make(std::string path) {
  for (const auto& [plain, escaped] : {std::pair("$", "$$"), {" ", "\\ "}, {"#", "\\#"}}) {
    replace_all(path, plain, escaped);
  }
  return path;
}

std::string format_depfile(const std::string& target, const Words& paths, bool has_empty_rules) {
  constexpr size_t k_columns = 72;
  std::string text = target + ":";
  std::string empty_rules;
  size_t column = text.size();
  for (const std::string& path : paths) {
    const std::string name = quoted_for_make(path);
    if (column + name.size() > k_columns) {
      text += " \\\n";
      column = 0;
    }
    text.append(" ").append(name);
    column += name.size() + 1;
    if (has_empty_rules && &path != paths.data()) {
      empty_rules.append(name).append(":\n");
    }
  }
  return text + "\n" + empty_rules;
}

}  // namespace opkiln::daemon
