// What one statement does with the path of its own file.
#pragma once

#include "base/text.hpp"

namespace opkiln::daemon {

class PathUse {
 public:
  void on_word(std::string_view word) {
    if (word == "__FILE__" || word == "__BASE_FILE__" || word == "__builtin_FILE" ||
        word == "source_location") {
      (m_is_printed.back() ? m_prints_path : m_passes_path_on) = true;
    } else if (word == "cerr" || word == "clog" || word == "cout") {
      m_is_printed.back() = true;
    }
    m_has_line |= word == "__LINE__";
    m_after_printer = word == "printf" || word == "fprintf" || word == "AT_ERROR" ||
                      word == "TORCH_CHECK" || word == "TORCH_WARN" || word == "runtime_error";
  }

  void on_mark(char mark) {
    if (mark == '(') {
      m_is_printed.push_back(m_after_printer);
    } else if (mark == ')' && m_is_printed.size() > 1) {
      m_is_printed.pop_back();
    }
    m_after_printer = false;
  }

  // Only a path that is printed beside its line is known to do without its folder.
  bool is_more_than_a_message() const { return m_passes_path_on || (m_prints_path && !m_has_line); }

 private:
  std::vector<bool> m_is_printed{false};  // For the statement, and each open parenthesis.
  bool m_after_printer = false;
  bool m_prints_path = false;
  bool m_passes_path_on = false;
  bool m_has_line = false;
};

}  // namespace opkiln::daemon
