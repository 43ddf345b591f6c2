// What an op sees of opkiln. It includes nothing, so that it builds in milliseconds with any
// host compiler and any NVRTC. Everything here is ABI: add at the end, never reorder.
#pragma once

#define OPKILN_ABI_VERSION 1

namespace opkiln {

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned int;
using i64 = long;
using u64 = unsigned long;

// Storage for 16-bit floats. A pointer to one takes arrays of that dtype.
struct half {
  u16 bits;
};
struct bfloat16 {
  u16 bits;
};

#if !defined(__CUDACC__) && !defined(__CUDA__)

// DLPack's DLDataType.
struct DType {
  enum Code : u8 { k_int = 0, k_uint = 1, k_float = 2, k_bfloat = 4, k_complex = 5, k_bool = 6 };

  u8 code;
  u8 bits;
  u16 lanes;

  constexpr i64 bytes() const { return bits / 8; }
  constexpr bool operator==(DType other) const {
    return code == other.code && bits == other.bits && lanes == other.lanes;
  }
  constexpr bool operator!=(DType other) const { return !(*this == other); }
};

constexpr DType k_float16{DType::k_float, 16, 1};
constexpr DType k_bfloat16{DType::k_bfloat, 16, 1};
constexpr DType k_float32{DType::k_float, 32, 1};
constexpr DType k_float64{DType::k_float, 64, 1};
constexpr DType k_int32{DType::k_int, 32, 1};
constexpr DType k_int64{DType::k_int, 64, 1};

// DLPack's DLDevice. Pinned host memory counts as CPU.
struct Device {
  enum Type : i32 { k_cpu = 1, k_cuda = 2 };

  i32 type;
  i32 index;

  constexpr bool is_cuda() const { return type == k_cuda; }
  constexpr bool operator==(Device other) const {
    return type == other.type && index == other.index;
  }
  constexpr bool operator!=(Device other) const { return !(*this == other); }
};

// DLPack's DLTensor. An op always gets strides, in elements, and a byte_offset of 0.
// As a parameter: `const Tensor&` is read, `Tensor&` is written, and a pointer may be null.
struct Tensor {
  void* data;
  Device device;
  i32 ndim;
  DType dtype;
  const i64* shape;
  const i64* strides;
  u64 byte_offset;

  // True for a None inside a list.
  bool is_none() const { return dtype.bits == 0; }

  i64 numel() const {
    i64 count = 1;
    for (i32 axis = 0; axis < ndim; ++axis) {
      count *= shape[axis];
    }
    return count;
  }

  bool is_contiguous() const {
    i64 expected = 1;
    for (i32 axis = ndim - 1; axis >= 0; --axis) {
      if (shape[axis] != 1 && strides[axis] != expected) {
        return numel() == 0;
      }
      expected *= shape[axis];
    }
    return true;
  }
};

// Takes a list of tensors, or a single tensor as a list of one. Declared like Tensor.
struct TensorList {
  const Tensor* items;
  i64 size;

  const Tensor& operator[](i64 index) const { return items[index]; }
  const Tensor* begin() const { return items; }
  const Tensor* end() const { return items + size; }
};

struct Dim3 {
  u32 x = 1;
  u32 y = 1;
  u32 z = 1;
};

struct LaunchShape {
  Dim3 grid;
  Dim3 block;
  u32 shared_bytes = 0;  // Dynamic shared memory, up to Gpu::max_shared_bytes.
};

struct Gpu {
  i32 capability;  // 90 for 9.0.
  i32 multiprocessors;
  i32 max_shared_bytes;  // For one block.
  i32 max_threads_per_multiprocessor;
};

// Selects TypeError, ValueError or opkiln.Error in Python.
enum class Failure : i32 { type = 1, value = 2, runtime = 3 };

// An op's way out. Declare a `const Context&` parameter; callers neither see nor pass it.
// It lives for one call and belongs to the calling thread.
struct Context {
  using Task = void (*)(const void* closure, i64 task, i32 thread);

  u64 size;       // Of this struct in the running client; later versions append members.
  Device device;  // The GPU that the call's tensors are on, else the CPU.
  void* stream;   // The framework's current CUstream on that GPU.
  Gpu gpu;        // All zero on the CPU.
  i32 threads;    // The most threads that parallel_for will use.

  void (*parallel_for_fn)(const Context*, i64 tasks, Task task, const void* closure);
  bool (*launch_fn)(const Context*, const char* kernel, const LaunchShape* shape,
                    const void* const* arguments, const u32* sizes, i32 count);
  void* (*workspace_fn)(const Context*, u64 bytes);
  void (*fail_fn)(const Context*, Failure failure, const char* format, ...);

  // Calls body(task, thread) once for each task in [0, tasks), with thread in [0, threads).
  // Threads take tasks in order as they become free; a single task runs on the caller.
  template <class Body>
  void parallel_for(i64 tasks, const Body& body) const {
    const Task task = [](const void* closure, i64 index, i32 thread) {
      (*static_cast<const Body*>(closure))(index, thread);
    };
    parallel_for_fn(this, tasks, task, &body);
  }

  // Queues one of this op's kernels, such as "fill<float, 4>", on `stream`, compiling it on first
  // use. On false the failure is already recorded, and the op should return.
  template <class... Arguments>
  bool launch(const char* kernel, const LaunchShape& shape, const Arguments&... arguments) const {
    const void* const addresses[] = {static_cast<const void*>(&arguments)..., nullptr};
    // NOLINTNEXTLINE(bugprone-sizeof-expression): the size of a pointer argument is meant.
    const u32 sizes[] = {static_cast<u32>(sizeof(Arguments))..., 0};
    return launch_fn(this, kernel, &shape, addresses, sizes, sizeof...(Arguments));
  }

  // Uninitialised memory on `device`, aligned to 256 bytes, for this call and the kernels that it
  // queues. On null the failure is already recorded.
  void* workspace(u64 bytes) const { return workspace_fn(this, bytes); }

  // Makes the call fail once the op returns. The format is printf's; the first failure wins.
  template <class... Values>
  void fail(Failure failure, const char* format, Values... values) const {
    fail_fn(this, failure, format, values...);
  }
};

#endif

}  // namespace opkiln
