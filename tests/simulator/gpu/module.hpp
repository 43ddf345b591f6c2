// An image that is loaded on one GPU, and its kernels.
#pragma once

#include <memory>

#include "tests/simulator/gpu/images.hpp"
#include "tests/simulator/gpu/memory.hpp"
#include "tests/simulator/instructions/linker.hpp"

namespace simulator {

class Module;

class Kernel {
 public:
  Kernel(const Module& home, std::string_view symbol, const KernelFacts* assembled,
         const ptx::Function* source);

  // Throws CUDA_ERROR_NOT_SUPPORTED if the simulator cannot run it.
  const Program& program();

  int attribute(int number) const;
  void set_attribute(int number, int value);
  // On one multiprocessor.
  int resident_blocks(u64 threads, u64 dynamic_shared_bytes) const;
  // Throws what the driver would. A kernel's own cluster shape is filled in.
  void check_launch(Shape& shape) const;

  const Module& module;
  const std::string name;
  KernelFacts facts;

 private:
  void check_cluster(const Shape& shape) const;

  const ptx::Function* m_source;
  std::optional<Program> m_program;
  u32 m_max_dynamic_shared_bytes = 0;
  bool m_allows_large_clusters = false;
};

class Module {
 public:
  Module(const Gpu& home, const char* image, Memory& memory);
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;

  Kernel& kernel(std::string_view name);
  Range variable(std::string_view name) const;

  const Gpu& gpu;
  Target target;
  ptx::Module syntax;
  Addresses addresses;

 private:
  void add_variable(std::string_view name, u64 bytes, Memory& memory);
  void initialise(const ptx::Variable& variable) const;

  Image m_image;
  std::map<std::string, Range, std::less<>> m_variables;
  std::map<std::string, Kernel, std::less<>> m_kernels;
};

}  // namespace simulator
