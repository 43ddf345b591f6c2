// A line of JSON for each call, which tests/support/driver.py reads.
#pragma once

#include "tests/simulator/basics.hpp"

namespace simulator {

class CallLog {
 public:
  // With an empty path it keeps nothing.
  void write_to(const std::string& path);
  bool is_open() const { return m_file >= 0; }

  // Adds to the line of the present call.
  void note(std::string_view key, std::string_view text);
  void note(std::string_view key, u64 number) { note_json(key, std::to_string(number)); }
  void note(std::string_view key, Dim3 extents);
  void note_json(std::string_view key, std::string_view json);

  void finish_line(std::string_view function);

 private:
  int m_file = -1;
  std::string m_line;
};

}  // namespace simulator
