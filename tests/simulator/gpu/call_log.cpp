#include "tests/simulator/gpu/call_log.hpp"

#include <fcntl.h>
#include <unistd.h>

namespace simulator {

void CallLog::write_to(const std::string& path) {
  if (is_open()) {
    close(m_file);
  }
  m_file = path.empty() ? -1 : open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
  require(path.empty() || is_open(), CUDA_ERROR_OPERATING_SYSTEM, "cannot write {}", path);
}

void CallLog::note(std::string_view key, std::string_view text) {
  std::string json = "\"";
  for (const char c : is_open() ? text : "") {
    json += c == '"' || c == '\\' || c < ' ' ? '?' : c;
  }
  note_json(key, json + '"');
}

void CallLog::note(std::string_view key, Dim3 extents) {
  if (is_open()) {
    note_json(key, fmt::format("[{}, {}, {}]", extents.x, extents.y, extents.z));
  }
}

void CallLog::note_json(std::string_view key, std::string_view json) {
  if (is_open()) {
    m_line += fmt::format(", \"{}\": {}", key, json);
  }
}

void CallLog::finish_line(std::string_view function) {
  if (is_open()) {
    const std::string line = fmt::format("{{\"name\": \"{}\", \"pid\": {}, \"thread\": {}{}}}\n",
                                         function, getpid(), gettid(), m_line);
    if (write(m_file, line.data(), line.size()) < 0) {
      std::perror("the simulator's log");
    }
  }
  m_line.clear();
}

}  // namespace simulator
