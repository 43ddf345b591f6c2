// The simulator runs PTX, and compilers hand out machine code. Where this library is preloaded,
// NVRTC's cubins carry their PTX, with source lines, and nvcc's carry it as line information.
// It also follows opkiln into its daemon and compilers, which get environments of their own.
#include "tests/simulator/preload/keep_ptx.hpp"

#include <alloca.h>
#include <dlfcn.h>
#include <spawn.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <string_view>

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

using Lookup = void*(void*, const char*) noexcept;
using Words = char* const*;

Lookup* real_dlsym() {
  static auto* const found = reinterpret_cast<Lookup*>(dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5"));
  return found;
}

// The library in which the last of NVRTC's functions was looked up.
void* g_nvrtc = nullptr;

template <class... Values>
int call_nvrtc(const char* name, Values... values) {
  return reinterpret_cast<int (*)(Values...)>(real_dlsym()(g_nvrtc, name))(values...);
}

int compile_with_lines(void* program, int count, const char* const* options) {
  const bool has_lines = std::any_of(options, options + count, [](std::string_view option) {
    return option == "-G" || option.ends_with("-device-debug") || option.ends_with("-lineinfo") ||
           option.ends_with("-line-info");
  });
  auto** all = static_cast<const char**>(alloca((count + 1) * sizeof(char*)));
  *std::copy_n(options, count, all) = "-lineinfo";
  return call_nvrtc("nvrtcCompileProgram", program, has_lines ? count : count + 1, all);
}

int size_with_ptx(void* program, std::size_t* size) {
  std::size_t ptx_size = 0;
  call_nvrtc("nvrtcGetPTXSize", program, &ptx_size);
  const int result = call_nvrtc("nvrtcGetCUBINSize", program, size);
  // CuPy takes the last byte for a terminator, and drops it.
  *size += *size > 0 ? ptx_size + 1 : 0;
  return result;
}

int cubin_with_ptx(void* program, char* image) {
  std::size_t size = 0;
  call_nvrtc("nvrtcGetCUBINSize", program, &size);
  const int result = call_nvrtc("nvrtcGetCUBIN", program, image);
  if (result != 0 || size == 0) {
    return result;
  }
  image[simulator::k_ptx_mark_position] = simulator::k_ptx_mark;
  Elf64_Ehdr header;
  std::memcpy(&header, image, sizeof header);
  return call_nvrtc("nvrtcGetPTX", program, image + simulator::end_of_tables(header));
}

void* replacement_for(std::string_view name) {
  return name == "nvrtcCompileProgram" ? reinterpret_cast<void*>(compile_with_lines)
         : name == "nvrtcGetCUBINSize" ? reinterpret_cast<void*>(size_with_ptx)
         : name == "nvrtcGetCUBIN"     ? reinterpret_cast<void*>(cubin_with_ptx)
                                       : nullptr;
}

std::size_t count_of(Words words) {
  std::size_t count = 0;
  while (words != nullptr && words[count] != nullptr) {
    ++count;
  }
  return count;
}

// This runs after a fork, so it takes no memory from the heap.
template <class Start>
int start_with_one_more(Words words, const char* more, const Start& start) {
  const std::size_t count = count_of(words);
  auto** all = static_cast<const char**>(alloca((count + 2) * sizeof(char*)));
  *std::copy_n(words, count, all) = more;
  all[count + 1] = nullptr;
  return start(const_cast<Words>(all));
}

const char* preload_if(bool is_wanted) {
  return is_wanted && std::getenv("LD_PRELOAD") != nullptr ? "LD_PRELOAD=" OWN_PATH : nullptr;
}

const char* option_for(std::string_view program, Words arguments) {
  const bool makes_cubin = std::any_of(arguments, arguments + count_of(arguments),
                                       [](std::string_view it) { return it == "-cubin"; });
  return program.ends_with("/nvcc") && makes_cubin ? "-lineinfo" : nullptr;
}

auto* const g_execve = reinterpret_cast<decltype(&execve)>(real_dlsym()(RTLD_NEXT, "execve"));

}  // namespace

// The real function must see its true caller, so the last call has to be a jump.
EXPORT void* dlsym(void* library, const char* name) noexcept {
  void* replacement = replacement_for(name);
  if (replacement != nullptr && real_dlsym()(library, name) != nullptr) {
    g_nvrtc = library;
    return replacement;
  }
  return real_dlsym()(library, name);
}

// This is how the daemon starts compilers.
EXPORT int execve(const char* program, Words arguments, Words environment) noexcept {
  const char* preload = preload_if(std::string_view(program).ends_with("/opkiln-nvrtc"));
  return start_with_one_more(arguments, option_for(program, arguments), [&](Words words) {
    return start_with_one_more(
        environment, preload, [&](Words variables) { return g_execve(program, words, variables); });
  });
}

// And this is how a client starts the daemon.
EXPORT int posix_spawn(pid_t* child, const char* program, const posix_spawn_file_actions_t* actions,
                       const posix_spawnattr_t* attributes, Words arguments, Words environment) {
  auto* real = reinterpret_cast<decltype(&posix_spawn)>(real_dlsym()(RTLD_NEXT, "posix_spawn"));
  const char* preload =
      preload_if(std::string_view(program).ends_with("/bin/opkiln") && count_of(arguments) > 1 &&
                 std::string_view(arguments[1]) == "daemon");
  return start_with_one_more(environment, preload, [&](Words variables) {
    return real(child, program, actions, attributes, arguments, variables);
  });
}
