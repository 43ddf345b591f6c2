// The Context of one call to a host function.
#pragma once

#include <opkiln/read.h>

#include <array>
#include <forward_list>
#include <memory>
#include <optional>

#include "client/runtime/kernel.hpp"
#include "client/runtime/op.hpp"

namespace opkiln::client {

// Of the structs in op.h, only Context may grow, since only it carries its size. It grows at its
// end, as launch.h and read.h show, so that an op can tell from `size` whether a member is there.
//
// Any edit of op.h, even of a comment, makes every stored op that includes it a miss.
class CallContext : public ReadContext {
 public:
  CallContext(const Op& op, const Function& function, const Framework& framework)
      : m_op(op), m_function(function), m_framework(framework) {}

  // Fills in the Context. Only this touches CUDA, and only if `used` is a GPU.
  void open(Device used);

  // Gives back what the call took on the GPU, and throws the first failure, if there was one.
  void close();

 private:
  static constexpr u64 k_workspace_alignment = 256;

  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };

  static CallContext& from(const Context* context);
  static void record_formatted(const Context* context, Failure failure, const char* format, ...);

  // Runs `action`, and turns what it throws into a recorded failure.
  template <class Action>
  bool attempt(const Action& action);

  void record(ErrorKind kind, std::string_view message);
  void run_tasks(i64 tasks, Task task, const void* closure);
  void launch_kernel(const char* name, const Launch& launch, const void* const* arguments,
                     std::span<const u32> sizes) const;
  void* allocate(u64 bytes);
  void read(void* to, const void* source, u64 bytes, const char* refusal) const;

  const Op& m_op;
  const Function& m_function;
  const Framework& m_framework;
  const GpuDevice* m_gpu = nullptr;
  std::optional<ContextScope> m_scope;
  std::forward_list<StreamMemory> m_gpu_memory;  // Freed inside m_scope.
  std::forward_list<std::unique_ptr<void, Free>> m_cpu_memory;
  // The first CPU workspace, if it fits. Aligned memory from the heap costs as much as a small op.
  alignas(k_workspace_alignment) std::array<std::byte, 8192> m_small_workspace;
  bool m_small_workspace_taken = false;
  std::atomic<bool> m_failed{false};  // Tasks on several threads may fail at once.
  std::optional<Error> m_failure;
};

}  // namespace opkiln::client
