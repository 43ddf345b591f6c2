// Functions that report what they were given.
#include <opkiln/op.h>

using namespace opkiln;

/// Multiplies the first n elements by a.
extern "C" void scale(float* x, long n, float a = 2.0F) {
  for (long index = 0; index < n; ++index) {
    x[index] *= a;
  }
}

extern "C" double first(const double* x) { return x != nullptr ? x[0] : -1; }
extern "C" u64 address(const void* x) { return reinterpret_cast<u64>(x); }
extern "C" u16 half_bits(const half* x) { return x->bits; }
extern "C" u16 bfloat16_bits(const bfloat16* x) { return x->bits; }

extern "C" bool echo_bool(bool value) { return value; }
extern "C" i8 echo_int8(i8 value) { return value; }
extern "C" u8 echo_uint8(u8 value) { return value; }
extern "C" i16 echo_int16(i16 value) { return value; }
extern "C" u16 echo_uint16(u16 value) { return value; }
extern "C" i32 echo_int32(i32 value) { return value; }
extern "C" u32 echo_uint32(u32 value) { return value; }
extern "C" i64 echo_int64(i64 value) { return value; }
extern "C" u64 echo_uint64(u64 value) { return value; }
extern "C" float echo_float(float value) { return value; }
extern "C" double echo_double(double value) { return value; }

extern "C" int digits(int, int in, int lambda = 3) { return 10 * in + lambda; }
extern "C" int name() { return 1; }
extern "C" int _hidden() { return 2; }

/// Writes the address, dtype code, bits, ndim, and each size and stride.
extern "C" void describe(const Tensor& x, i64* out) {
  *out++ = reinterpret_cast<i64>(x.data) + static_cast<i64>(x.byte_offset);
  *out++ = x.dtype.code;
  *out++ = x.dtype.bits;
  *out++ = x.ndim;
  for (i32 axis = 0; axis < x.ndim; ++axis) {
    *out++ = x.shape[axis];
    *out++ = x.strides[axis];
  }
}

extern "C" i64 count(const TensorList& read, TensorList* written = nullptr) {
  i64 total = written != nullptr ? 1000 * written->size : 0;
  for (const Tensor& item : read) {
    total += item.is_none() ? 100 : item.numel();
  }
  return total;
}

extern "C" void refuse(const Context& context, int failure, float* x = nullptr) {
  context.fail(static_cast<Failure>(failure), "%d is %s for %p", failure, "wrong", x);
  context.fail(Failure::runtime, "the second failure");
}

extern "C" u64 workspace(const Context& context, u64 bytes) {
  auto* memory = static_cast<char*>(context.workspace(bytes));
  for (u64 index = 0; memory != nullptr && index < bytes; ++index) {
    memory[index] = 1;
  }
  return reinterpret_cast<u64>(memory);
}

extern "C" void launch_without_gpu(const Context& context) { context.launch("nothing", {}); }

extern "C" int threads(const Context& context) { return context.threads; }

/// Counts the visits to each task, and notes its thread.
extern "C" void visit(const Context& context, i32* visits, i32* thread_of, long tasks) {
  context.parallel_for(tasks, [&](i64 task, i32 thread) {
    __atomic_add_fetch(&visits[task], 1, __ATOMIC_RELAXED);
    thread_of[task] = thread;
  });
}

/// Returns only if all threads run at once. Gives the set of their numbers, as bits.
extern "C" int meet(const Context& context) {
  int arrived = 0;
  int numbers = 0;
  context.parallel_for(context.threads, [&](i64, i32 thread) {
    __atomic_or_fetch(&numbers, 1 << thread, __ATOMIC_SEQ_CST);
    __atomic_add_fetch(&arrived, 1, __ATOMIC_SEQ_CST);
    while (__atomic_load_n(&arrived, __ATOMIC_SEQ_CST) < context.threads) {
    }
  });
  return numbers;
}

/// Sets flags[0], waits for flags[1], and then gives the first element of each tensor, summed.
extern "C" float handshake(i32* flags, const TensorList& tensors) {
  __atomic_store_n(&flags[0], 1, __ATOMIC_SEQ_CST);
  while (__atomic_load_n(&flags[1], __ATOMIC_SEQ_CST) == 0) {
  }
  float sum = 0;
  for (const Tensor& item : tensors) {
    sum += *static_cast<const float*>(item.data);
  }
  return sum;
}
