// DLPack 1.x's structures. Distributions still ship its 0.x header, which lacks most of them.
#pragma once

#include <opkiln/op.h>

namespace opkiln::python::dlpack {

constexpr u32 k_major = 1;
constexpr u64 k_read_only = 1;
constexpr u64 k_copied = 2;

struct Version {
  u32 major;
  u32 minor;
};

// DLManagedTensorVersioned. The unversioned kind begins with its Tensor.
struct Managed {
  Version version;
  void* manager;
  void (*deleter)(Managed*);
  u64 flags;
  Tensor tensor;
};

// DLPackExchangeAPI. Its functions return 0 for success.
struct Exchange {
  Version version;
  const Exchange* previous;
  int (*allocate)(Tensor* prototype, Managed** made, void* error_context,
                  void (*set_error)(void* error_context, const char* kind, const char* message));
  void* export_managed;
  void* import_managed;
  int (*describe)(void* object, Tensor* described);
  int (*current_stream)(i32 device_type, i32 device_index, void** stream);
};

}  // namespace opkiln::python::dlpack
