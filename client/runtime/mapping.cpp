#include "client/runtime/mapping.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cfenv>
#include <system_error>

#include "base/file.hpp"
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
// are reused. So the path also spells the file's inode, in steps that lead nowhere. It
// has our process id, because to a debugger /proc/self is its own.
std::string unique_path(int descriptor, ino_t inode) {
  std::string path = real_path("/proc/self") + "/fd/";
  for (; inode != 0; inode >>= 1) {
    path += (inode & 1) != 0 ? "./" : "/";
  }
  return path + std::to_string(descriptor);
}

// A library that was linked with -ffast-math turns on flush-to-zero as it loads.
void* open_library(const std::string& path) {
  std::fenv_t arithmetic;
  std::fegetenv(&arithmetic);
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  std::fesetenv(&arithmetic);
  return library;
}

void* open_from_memory(const std::string& name, std::string_view bytes) {
  const std::string path = make_memory_file(name, bytes);
  void* library = open_library(path);
  if (library == nullptr) {
    std::string cause = dlerror();
    close(std::stoi(name_of(path)));
    replace_all(cause, path + ": ", "");
    fail(
        "cannot load {}: {}; what it calls must be defined in its sources or named in op.toml's "
        "`libraries`, and those must be on the library path",
        name, cause);
  }
  return library;
}

}  // namespace

std::string make_memory_file(const std::string& name, std::string_view bytes) {
  const int descriptor = memfd_create(("opkiln:" + name.substr(0, k_longest_name)).c_str(),
                                      MFD_CLOEXEC | MFD_ALLOW_SEALING);
  struct stat status{};
  if (descriptor < 0 || !fill_and_seal(descriptor, bytes) || fstat(descriptor, &status) != 0) {
    const Descriptor closed(descriptor);
    fail("cannot put {} into a memory file: {}; check this process's limits (ulimit -a)", name,
         std::strerror(errno));
  }
  return unique_path(descriptor, status.st_ino);
}

void* map_library(const std::string& name, const ServedFile& library) try {
  return g_libraries->get(library.digest, [&] {
    if (library.path.empty()) {
      return open_from_memory(name, library.bytes);
    }
    void* opened = open_library(library.path);
    if (opened == nullptr) {
      File file(library.path, O_RDONLY);
      opened = open_from_memory(name, file.read(file.size()));
    }
    return opened;
  });
} catch (const std::system_error&) {
  return nullptr;
}

}  // namespace opkiln::client
