#include "client/runtime/call_context.hpp"

#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <utility>

#include "client/runtime/kernels.hpp"
#include "client/runtime/threads.hpp"

namespace opkiln::client {
namespace {

constexpr u64 k_largest_workspace = u64{1} << 47;

ErrorKind error_kind(Failure failure) {
  if (failure == Failure::type) {
    return ErrorKind::type;
  }
  return failure == Failure::value ? ErrorKind::value : ErrorKind::failure;
}

void check_sizes(const Function& kernel, std::span<const u32> sizes) {
  if (sizes.size() != kernel.params.size()) {
    fail("kernel {} takes {} arguments, but launch() got {}", kernel.name, kernel.params.size(),
         sizes.size());
  }
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    if (const Param& param = kernel.params[index]; param.size != sizes[index]) {
      fail(
          "kernel {} takes {} bytes for argument {} ({} {}), but launch() got {}; cast it to that "
          "type",
          kernel.name, param.size, index + 1, param.type, param.name, sizes[index]);
    }
  }
}

}  // namespace

CallContext& CallContext::from(const Context* context) {
  return *static_cast<CallContext*>(const_cast<Context*>(context));
}

template <class Action>
bool CallContext::attempt(const Action& action) {
  try {
    action();
    return true;
  } catch (const Error& error) {
    record(error.kind(), error.what());
  } catch (const std::exception& error) {
    record(ErrorKind::failure, error.what());
  } catch (...) {
    record(ErrorKind::failure, "an exception that is no std::exception was thrown");
  }
  return false;
}

void CallContext::open(Device used) {
  size = sizeof(ReadContext);
  device = used;
  stream = nullptr;
  gpu = {};
  threads = thread_count(m_framework.requester);
  if (used.is_cuda()) {
    m_gpu = &gpu_device(used.index);
    m_scope.emplace(*m_gpu);
    stream = m_framework.stream;
    gpu = m_gpu->properties;
  }
  parallel_for_fn = [](const Context* context, i64 tasks, Task task, const void* closure) {
    from(context).run_tasks(tasks, task, closure);
  };
  launch_with_fn = [](const Context* context, const char* kernel, const LaunchShape* shape,
                      const LaunchOptions* options, const void* const* arguments, const u32* sizes,
                      i32 count) {
    CallContext& self = from(context);
    return self.attempt(
        [&] { self.launch_kernel(kernel, {*shape, *options}, arguments, {sizes, sizes + count}); });
  };
  launch_fn = [](const Context* context, const char* kernel, const LaunchShape* shape,
                 const void* const* arguments, const u32* sizes, i32 count) {
    const LaunchOptions none;
    return from(context).launch_with_fn(context, kernel, shape, &none, arguments, sizes, count);
  };
  workspace_fn = [](const Context* context, u64 bytes) {
    void* memory = nullptr;
    from(context).attempt([&] { memory = from(context).allocate(bytes); });
    return memory;
  };
  read_fn = [](const Context* context, void* to, const void* source, u64 bytes,
               const char* refusal) {
    return from(context).attempt([&] { from(context).read(to, source, bytes, refusal); });
  };
  fail_fn = record_formatted;
}

void CallContext::record_formatted(const Context* context, Failure failure, const char* format,
                                   ...) {
  std::array<char, 2048> message{};
  va_list values;
  va_start(values, format);
  std::vsnprintf(message.data(), message.size(), format, values);
  va_end(values);
  from(context).record(error_kind(failure), message.data());
}

void CallContext::close() {
  if (m_scope) {
    attempt([&] {
      order_before(m_framework.followers, stream);
      for (StreamMemory& memory : m_gpu_memory) {
        memory.close();
      }
      m_scope->close();
    });
  }
  if (m_failure) {
    throw Error(*m_failure);
  }
}

void CallContext::record(ErrorKind kind, std::string_view message) {
  if (!m_failed.exchange(true)) {
    m_failure.emplace(kind, fmt::format("{}(): {}", m_function.name, message));
  }
}

void CallContext::run_tasks(i64 tasks, Task task, const void* closure) {
  std::atomic<i64> next{0};
  const auto work = [&](int thread) {
    const bool finished = attempt([&] {
      for (i64 index = next++; index < tasks; index = next++) {
        task(closure, index, thread);
      }
    });
    if (!finished) {
      next = tasks;
    }
  };
  if (tasks <= 1 || threads == 1) {
    work(0);
  } else {
    run_on_threads(threads, std::cref(work));
  }
}

void CallContext::launch_kernel(const char* name, const Launch& launch,
                                const void* const* arguments, std::span<const u32> sizes) const {
  if (m_gpu == nullptr) {
    throw Error(ErrorKind::value,
                fmt::format("cannot launch {}, as no argument is on a GPU", name));
  }
  const Kernels::Found found = m_op.kernels().find(*m_gpu, name, stream, m_framework.requester);
  if (found.overloads.size() > 1) {
    base::fail("the kernel {} is overloaded, and launch() sees no types. Give each its own name",
               name);
  }
  check_sizes(found.overloads.front().signature(), sizes);
  found.launch(found.overloads.front(), launch, stream, const_cast<void**>(arguments));
}

void* CallContext::allocate(u64 bytes) {
  if (bytes <= k_largest_workspace) {
    const u64 rounded =
        (std::max<u64>(bytes, 1) + k_workspace_alignment - 1) & -k_workspace_alignment;
    if (m_gpu != nullptr) {
      return m_framework.allocate ? m_framework.allocate(device, rounded)
                                  : m_gpu_memory.emplace_front(*m_gpu, stream, rounded).data();
    }
    if (rounded <= m_small_workspace.size() && !std::exchange(m_small_workspace_taken, true)) {
      return m_small_workspace.data();
    }
    if (void* memory =
            m_cpu_memory.emplace_front(std::aligned_alloc(k_workspace_alignment, rounded)).get()) {
      return memory;
    }
  }
  base::fail("out of memory for a workspace of {} bytes", bytes);
}

void CallContext::read(void* to, const void* source, u64 bytes, const char* refusal) const {
  if (m_gpu == nullptr) {
    std::memcpy(to, source, bytes);
    return;
  }
  const cuda::Driver& driver = cuda::driver();
  if (is_capturing(stream)) {
    throw Error(ErrorKind::value, refusal);
  }
  driver.copy_to_host(to, reinterpret_cast<cuda::Address>(source), bytes, stream);
  driver.stream_synchronize(stream);
}

}  // namespace opkiln::client
