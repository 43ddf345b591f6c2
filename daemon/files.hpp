#pragma once

#include <string>
#include <string_view>

namespace opkiln::daemon {

// These throw client::Error, naming the path. A user's source has a lower size limit than a file
// that a build made. write_file creates missing folders.
std::string read_source(const std::string& path);
std::string read_file(const std::string& path);
void write_file(const std::string& path, std::string_view bytes);

// NVRTC takes one nowhere, and other compilers only at the very start.
std::string_view without_byte_order_mark(std::string_view text);

// A private folder that is removed with this object.
class ScratchDir {
 public:
  explicit ScratchDir(const std::string& parent);
  ScratchDir(const ScratchDir&) = delete;
  ScratchDir& operator=(const ScratchDir&) = delete;
  ~ScratchDir();

  const std::string& path() const { return m_path; }
  std::string operator/(std::string_view name) const { return m_path + "/" + std::string(name); }

 private:
  std::string m_path;
};

}  // namespace opkiln::daemon
