// Runs kernels for the simulator, whose executor.py is the other end. Launches arrive on standard
// input, a socket. A fault ends this process, which owns nothing: device memory is the simulator's.
#include <dlfcn.h>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "tests/driver/shim/block.hpp"

namespace shim {
namespace {

constexpr std::size_t k_max_shared_bytes = std::size_t{256} << 10;

struct Range {
  char* begin;
  std::size_t size;
};

struct Launch {
  Range window;  // All of this device's memory that is in use, with margins.
  uint3 grid;
  uint3 block;
  unsigned shared_bytes;
  unsigned backwards;
};

// The launch's part is in the middle, and the rest is out of bounds.
alignas(1024) unsigned char g_shared[3 * k_max_shared_bytes];

template <class T>
T receive() {
  T value;
  if (std::fread(&value, sizeof value, 1, stdin) != 1) {
    std::_Exit(0);
  }
  return value;
}

template <class T>
std::vector<T> receive_list() {
  std::vector<T> items(receive<std::size_t>() / sizeof(T));
  if (std::fread(items.data(), sizeof(T), items.size(), stdin) != items.size()) {
    std::_Exit(0);
  }
  return items;
}

const Kernel& open_kernel(const char* path) {
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    fault("%s", dlerror());
  }
  return *static_cast<const Kernel*>(dlsym(library, "shim_kernel"));
}

using Argument = std::vector<char>;

// The simulator sized the arguments as the device image says.
void check_arguments(const Kernel& kernel, const std::vector<Argument>& arguments) {
  if (arguments.size() != kernel.parameter_count) {
    fault("the image has %zu parameters, but the source %u", arguments.size(),
          kernel.parameter_count);
  }
  for (unsigned index = 0; index < kernel.parameter_count; ++index) {
    if (arguments[index].size() != kernel.parameter_sizes[index]) {
      fault("parameter %u has %zu bytes in the image, but %u in the source", index,
            arguments[index].size(), kernel.parameter_sizes[index]);
    }
  }
}

void expose_memory(const Launch& launch, const std::vector<Range>& allocations) {
  mprotect(launch.window.begin, launch.window.size, PROT_READ | PROT_WRITE);
  __asan_poison_memory_region(launch.window.begin, launch.window.size);
  for (const Range& allocation : allocations) {
    __asan_unpoison_memory_region(allocation.begin, allocation.size);
  }
  __asan_poison_memory_region(g_shared, sizeof g_shared);
  __asan_unpoison_memory_region(dynamic_shared(), launch.shared_bytes);
}

void poison_shared_memory(const Kernel& kernel, unsigned dynamic_bytes) {
  std::memset(dynamic_shared(), k_poison, dynamic_bytes);
  // Not memset, which would object to ASan's margins between the variables.
  volatile auto* word = reinterpret_cast<Bits*>(kernel.static_shared_begin);
  while (word < reinterpret_cast<Bits*>(kernel.static_shared_end)) {
    *word++ = ~Bits{0};
  }
}

void run_grid(const Launch& launch, const Kernel& kernel, std::vector<Argument>& arguments) {
  std::vector<void*> addresses;
  for (Argument& argument : arguments) {
    addresses.push_back(argument.data());
  }
  gridDim = launch.grid;
  blockDim = launch.block;
  const Bits blocks = Bits{gridDim.x} * gridDim.y * gridDim.z;
  for (Bits position = 0; position < blocks; ++position) {
    const Bits block = launch.backwards ? blocks - 1 - position : position;
    blockIdx = {static_cast<unsigned>(block % gridDim.x),
                static_cast<unsigned>(block / gridDim.x % gridDim.y),
                static_cast<unsigned>(block / gridDim.x / gridDim.y)};
    poison_shared_memory(kernel, launch.shared_bytes);
    run_block(kernel, addresses.data(), (position + launch.backwards) % 2);
  }
}

void serve_launch() {
  const auto launch = receive<Launch>();
  const Kernel& kernel = open_kernel(receive_list<char>().data());
  const auto allocations = receive_list<Range>();
  const auto variables = receive_list<char*>();
  std::vector<Argument> arguments(receive<std::size_t>());
  for (Argument& argument : arguments) {
    argument = receive_list<char>();
  }
  check_arguments(kernel, arguments);
  expose_memory(launch, allocations);
  for (std::size_t index = 0; index < variables.size(); ++index) {
    // A const one cannot be written, and never differs.
    if (const auto [own, size] = kernel.variables[index];
        std::memcmp(own, variables[index], size) != 0) {
      std::memcpy(own, variables[index], size);
    }
  }
  run_grid(launch, kernel, arguments);
  for (std::size_t index = 0; index < variables.size(); ++index) {
    std::memcpy(variables[index], kernel.variables[index].address, kernel.variables[index].size);
  }
  mprotect(launch.window.begin, launch.window.size, PROT_NONE);
  std::fflush(stdout);
}

}  // namespace

void* dynamic_shared() { return g_shared + k_max_shared_bytes; }

void fault(const char* format, ...) {
  std::va_list values;
  va_start(values, format);
  std::vfprintf(stderr, format, values);
  va_end(values);
  std::_Exit(1);
}

}  // namespace shim

extern "C" void shim_check_alignment(const void* address, std::size_t alignment) {
  if ((reinterpret_cast<std::size_t>(address) & (alignment - 1)) != 0) {
    std::fprintf(stderr, "misaligned address %p, which requires %zu byte alignment\n", address,
                 alignment);
    __sanitizer_print_stack_trace();
    std::_Exit(1);
  }
}

extern "C" void __asan_on_error() {
  std::fprintf(stderr, "in block (%u, %u, %u), thread (%u, %u, %u)\n", blockIdx.x, blockIdx.y,
               blockIdx.z, threadIdx.x, threadIdx.y, threadIdx.z);
}

int main() {
  const auto memory = shim::receive<shim::Range>();
  const int file = shim::receive<int>();
  if (mmap(memory.begin, memory.size, PROT_NONE, MAP_SHARED, file, 0) != memory.begin) {
    shim::fault("cannot map device memory at %p", static_cast<void*>(memory.begin));
  }
  do {
    shim::serve_launch();
  } while (write(STDIN_FILENO, "", 1) == 1);
}
