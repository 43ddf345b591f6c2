#include "client/runtime/mapping.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cfenv>
#include <cstring>

#include "client/error.hpp"
#include "client/runtime/lazy.hpp"

namespace opkiln::client {
namespace {

constexpr std::size_t k_longest_name = 200;

constinit Immortal<LazyMap<void*>> g_libraries;

bool fill_and_seal(int descriptor, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = TEMP_FAILURE_RETRY(write(descriptor, bytes.data(), bytes.size()));
    if (written < 0) {
      return false;
    }
    bytes.remove_prefix(written);
  }
  return fcntl(descriptor, F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_GROW | F_SEAL_SHRINK) == 0;
}

// dlopen takes a path that it has seen for the library that it loaded then, and descriptor numbers
// are reused. So the path also spells the file's inode, in steps that lead nowhere.
std::string unique_path(int descriptor, ino_t inode) {
  std::string path = "/proc/self/fd/";
  for (; inode != 0; inode >>= 1) {
    path += (inode & 1) != 0 ? "./" : "/";
  }
  return path + std::to_string(descriptor);
}

}  // namespace

MemoryFile::MemoryFile(const std::string& name, std::string_view bytes)
    : m_descriptor(memfd_create(("opkiln:" + name.substr(0, k_longest_name)).c_str(),
                                MFD_CLOEXEC | MFD_ALLOW_SEALING)) {
  struct stat status{};
  const int descriptor = m_descriptor.get();
  if (!m_descriptor || !fill_and_seal(descriptor, bytes) || fstat(descriptor, &status) != 0) {
    fail("cannot put {} into a memory file: {}; check this process's limits (ulimit -a)", name,
         std::strerror(errno));
  }
  m_path = unique_path(descriptor, status.st_ino);
}

void* map_library(const std::string& name, std::string_view digest, std::string_view bytes) {
  return g_libraries->get(digest, [&] {
    const MemoryFile file(name, bytes);
    // A library that was linked with -ffast-math turns on flush-to-zero as it loads.
    std::fenv_t arithmetic;
    std::fegetenv(&arithmetic);
    void* library = dlopen(file.path().c_str(), RTLD_NOW | RTLD_LOCAL);
    std::fesetenv(&arithmetic);
    if (library == nullptr) {
      std::string_view cause = dlerror();
      if (cause.starts_with(file.path() + ": ")) {
        cause.remove_prefix(file.path().size() + 2);
      }
      fail(
          "cannot load {}: {}; what it calls must be defined in its sources or named in op.toml's "
          "`libraries`, and those must be on the library path",
          name, cause);
    }
    return library;
  });
}

}  // namespace opkiln::client
