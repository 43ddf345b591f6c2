// Cubins, PTX and fat binaries. The driver is given their addresses, but not their sizes.
#pragma once

#include <map>
#include <optional>

#include "tests/simulator/gpu/gpus.hpp"

namespace simulator {

// What the assembler says of a kernel.
struct KernelFacts {
  std::vector<Range> parameters;
  u32 max_threads = 1024;
  u32 static_shared_bytes = 0;
  u32 registers = 0;
};

struct Cubin {
  Target target;
  std::map<std::string, KernelFacts, std::less<>> kernels;
  std::map<std::string, std::string> variables;  // With their initial bytes.
  std::string ptx;  // From preload/keep_ptx.cpp or from its line information, else empty.
};

Cubin read_cubin(const char* image);

// It has a cubin, PTX or both. The simulator can run only PTX.
struct Image {
  std::optional<Cubin> cubin;
  std::string ptx;
};

bool is_fat_binary(const char* image);

// The best cubin and the best PTX for that GPU.
Image read_fat_binary(const char* image, const Gpu& gpu);

}  // namespace simulator
