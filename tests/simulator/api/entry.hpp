// What every function of the API does around its own work.
#pragma once

#pragma GCC visibility push(default)
#include <cuda_runtime_api.h>
#pragma GCC visibility pop

#include "tests/simulator/gpu/operations.hpp"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace simulator {

// A reference to a lambda, so that one function serves all entries.
class Body {
 public:
  template <class Lambda>
  Body(const Lambda& lambda)  // NOLINT: implicit on purpose.
      : m_lambda(&lambda), m_call([](const void* it) { (*static_cast<const Lambda*>(it))(); }) {}

  void operator()() const { m_call(m_lambda); }

 private:
  const void* m_lambda;
  void (*m_call)(const void*);
};

// These take the lock, log the call, and turn an Error into its code. The runtime initialises
// itself, and all but its queries make a context current.
CUresult driver_call(const char* function, Body body);
cudaError_t runtime_call(const char* function, Body body);
cudaError_t runtime_query(const char* function, Body body);

// For a function that the simulator lacks.
CUresult refuse_driver_call(const char* function);
cudaError_t refuse_runtime_call(const char* function);

// Of the runtime's calls on this thread.
cudaError_t& last_runtime_error();

// Null for a code that the simulator never gives.
const char* error_name(int code);
// Why the last call that failed with this code did.
const char* error_reason(int code);
// Makes functions fail, as in "cuLaunchKernel=OUT_OF_MEMORY,cuInit=NO_DEVICE".
void plan_failures(std::string_view plan);

// A function of this library, or null.
void* own_function(const std::string& name);
// Whether the runtime's functions are this library's too.
bool replaces_runtime();

// Throws CUDA_ERROR_NOT_READY unless `is_done`.
void require_ready(bool is_done);

}  // namespace simulator
