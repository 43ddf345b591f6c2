// A cubin or PTX that is loaded on one GPU, with its own copy of the op's variables. All of it
// needs a ContextScope for that GPU. It is never unloaded, since a CUDA graph may still use it.
#pragma once

#include <list>

#include "client/runtime/kernel.hpp"

namespace opkiln::client {

// The kernels of one name.
using Overloads = std::list<Kernel>;

class Image {
 public:
  // With `has_unnamed_variables`, those count among its variables too, under their symbols.
  Image(const GpuDevice& gpu, LoadedKernels loaded, bool has_unnamed_variables);

  bool has(std::string_view name) const;
  Words instantiations() const;

  // These throw Error if it has nothing of that name.
  Overloads kernels(std::string_view name) const;
  const Function& variable(std::string_view name) const;

  // The caller waits for the GPU's work first.
  std::string read(const Function& variable) const;
  void write(const Function& variable, std::string_view bytes) const;

  // Call this before any kernel has run, if another image may have to take over.
  void note_initial_values();

  // Takes what has been written to the variables of `earlier`.
  void take_variables_from(const Image& earlier) const;

 private:
  struct Storage {
    cuda::Address address = 0;
    std::size_t size = 0;
  };

  Storage storage_of(const Function& variable) const;
  std::string carried_value(const Function& variable, std::string fresh) const;

  const GpuDevice& m_gpu;
  cuda::Handle m_module = nullptr;
  Functions m_functions;
  std::map<std::string, std::string> m_initial_values;
};

}  // namespace opkiln::client
