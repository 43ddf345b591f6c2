#include "daemon/files.hpp"

#include <array>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "cache/limits.hpp"
#include "client/error.hpp"
#include "client/limits.hpp"

namespace opkiln::daemon {
namespace {

namespace fs = std::filesystem;

void check_output_size(std::string_view path, std::uint64_t bytes) {
  if (bytes > cache::k_max_artifact_size) {
    client::fail(
        "{} is over the limit of {} MiB for what a build makes. Split the op, or pass its data "
        "as arguments.",
        path, cache::k_max_artifact_size >> 20);
  }
}

// The size is checked before reading, and again meanwhile, since a device or a pipe states none.
std::string read_checked(const std::string& path, void (*check)(std::string_view, std::uint64_t)) {
  std::string bytes;
  std::error_code no_size;
  if (const std::uintmax_t size = fs::file_size(path, no_size); !no_size) {
    check(path, size);
    bytes.reserve(size);
  }
  std::ifstream file(path, std::ios::binary);
  for (std::array<char, 1 << 16> block; file;) {
    const std::streamsize got = file.read(block.data(), block.size()).gcount();
    check(path, bytes.size() + got);
    bytes.append(block.data(), got);
  }
  if (!file.eof()) {
    client::fail("cannot read {}: {}", path, std::strerror(errno));
  }
  return bytes;
}

}  // namespace

std::string read_source(const std::string& path) {
  return read_checked(path, client::check_source_size);
}

std::string read_file(const std::string& path) { return read_checked(path, check_output_size); }

void write_file(const std::string& path, std::string_view bytes) {
  std::error_code reported_below;
  fs::create_directories(fs::path(path).parent_path(), reported_below);
  std::ofstream file(path, std::ios::binary);
  if (!file.write(bytes.data(), std::ssize(bytes)).flush()) {
    client::fail("cannot write {}: {}. Set TMPDIR to a folder with room.", path,
                 std::strerror(errno));
  }
}

std::string_view without_byte_order_mark(std::string_view text) {
  return text.substr(text.starts_with("\xef\xbb\xbf") ? 3 : 0);
}

std::string real_path(const std::string& path) {
  std::error_code absent;
  return fs::canonical(path, absent);
}

}  // namespace opkiln::daemon
