#include "daemon/files.hpp"

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "client/error.hpp"

namespace opkiln::daemon {

namespace fs = std::filesystem;

std::string read_file(const std::string& path) {
  const std::ifstream file(path, std::ios::binary);
  if (!file) {
    client::fail("cannot read {}: {}", path, std::strerror(errno));
  }
  std::ostringstream bytes;
  bytes << file.rdbuf();
  return std::move(bytes).str();
}

void write_file(const std::string& path, std::string_view bytes) {
  std::error_code reported_below;
  fs::create_directories(fs::path(path).parent_path(), reported_below);
  std::ofstream file(path, std::ios::binary);
  if (!file.write(bytes.data(), std::ssize(bytes)).flush()) {
    client::fail("cannot write {}: {}", path, std::strerror(errno));
  }
}

std::string_view without_byte_order_mark(std::string_view text) {
  return text.substr(text.starts_with("\xef\xbb\xbf") ? 3 : 0);
}

ScratchDir::ScratchDir(const std::string& parent) : m_path(parent + "/opkiln-XXXXXX") {
  std::error_code reported_below;
  fs::create_directories(parent, reported_below);
  if (mkdtemp(m_path.data()) == nullptr) {
    client::fail("cannot make a build folder in {}: {}. Set TMPDIR to a writable folder.", parent,
                 std::strerror(errno));
  }
}

ScratchDir::~ScratchDir() {
  std::error_code ignored;
  fs::remove_all(m_path, ignored);
}

}  // namespace opkiln::daemon
