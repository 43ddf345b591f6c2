// A static AArch64 program with no C library, so that building it needs no cross toolchain.
// It reads a Request and five tensors, takes one cpu_adam step and writes the tensors back.
#if defined(__aarch64__)

#include "../../kernels/optimizers/cpu_adam/cpu_adam.cpp"

namespace {

using namespace opkiln;

struct Request {
  double lr, beta1, beta2, eps, weight_decay;
  i64 step, size;
  DType dtypes[5];  // p, g, m, v and copy_to, which may have 0 bits.
};

enum SystemCall : i64 { k_read = 63, k_write = 64, k_exit = 93 };

i64 call(SystemCall number, i64 first, void* buffer = nullptr, i64 bytes = 0) {
  register i64 x8 asm("x8") = number;
  register i64 x0 asm("x0") = first;
  register void* x1 asm("x1") = buffer;
  register i64 x2 asm("x2") = bytes;
  asm volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2) : "memory");
  return x0;
}

void transfer(SystemCall direction, void* buffer, i64 bytes) {
  for (i64 done = 0; done < bytes;) {
    const i64 file = direction == k_read ? 0 : 1;
    const i64 moved = call(direction, file, static_cast<char*>(buffer) + done, bytes - done);
    if (moved <= 0) {
      call(k_exit, 2);
    }
    done += moved;
  }
}

Request request;
Context context;
float memory[5][1 << 16];
i64 workspace[16];
const i64 k_one = 1;

}  // namespace

extern "C" void _start() {
  context.device = {Device::k_cpu, 0};
  context.workspace_fn = [](const Context*, u64) -> void* { return workspace; };
  context.parallel_for_fn = [](const Context*, i64 tasks, Context::Task task, const void* closure) {
    for (i64 index = 0; index < tasks; ++index) {
      task(closure, index, 0);
    }
  };
  transfer(k_read, &request, sizeof request);
  Tensor tensors[5];
  TensorList lists[5];
  for (int i = 0; i < 5; ++i) {
    tensors[i] = {memory[i], context.device, 1, request.dtypes[i], &request.size, &k_one, 0};
    lists[i] = {tensors + i, 1};
    transfer(k_read, memory[i], request.size * request.dtypes[i].bytes());
  }
  step(context, lists[0], lists[1], lists[2], lists[3], request.step, request.lr, request.beta1,
       request.beta2, request.eps, request.weight_decay, true, 1, lists + 4);
  for (int i = 0; i < 5; ++i) {
    transfer(k_write, memory[i], request.size * request.dtypes[i].bytes());
  }
  call(k_exit, 0);
}

#endif
