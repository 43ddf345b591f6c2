/* opkiln for C99. Every function may be called from any thread, and after fork. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#pragma GCC visibility push(default)

typedef enum opkiln_status {
  OPKILN_OK = 0,
  OPKILN_TYPE_ERROR = 1,  /* An argument of the wrong kind or dtype. */
  OPKILN_VALUE_ERROR = 2, /* A wrong name, value, size, layout or device. */
  OPKILN_ERROR = 3        /* A load, compile, launch or the op itself failed. */
} opkiln_status;

/* DLPack's type codes and device types. */
enum { OPKILN_INT = 0, OPKILN_UINT = 1, OPKILN_FLOAT = 2, OPKILN_BFLOAT = 4, OPKILN_BOOL = 6 };
enum { OPKILN_CPU = 1, OPKILN_CUDA = 2 };

typedef struct opkiln_dtype {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes; /* 1 */
} opkiln_dtype;

/* Laid out as DLPack's DLTensor. */
typedef struct opkiln_tensor {
  void* data;
  int32_t device_type;
  int32_t device_index;
  int32_t ndim;
  opkiln_dtype dtype;
  const int64_t* shape;
  const int64_t* strides; /* In elements; NULL for row-major. */
  uint64_t byte_offset;
} opkiln_tensor;

typedef enum opkiln_kind {
  OPKILN_NONE = 0,
  OPKILN_INTEGER = 1, /* Also for bool. */
  OPKILN_UNSIGNED = 2,
  OPKILN_REAL = 3,
  OPKILN_TENSOR = 4,
  OPKILN_CONST_TENSOR = 5, /* Refused by a parameter that writes. */
  OPKILN_LIST = 6          /* Of tensors and OPKILN_NONE. */
} opkiln_kind;

typedef struct opkiln_value {
  opkiln_kind kind;
  const char* name; /* The parameter's, or NULL to go by position. */
  union {
    int64_t integer;
    uint64_t unsigned_integer;
    double real;
    opkiln_tensor tensor;
    struct {
      const struct opkiln_value* items;
      size_t size;
    } list;
  } as;
} opkiln_value;

typedef struct opkiln_load_options {
  size_t size;        /* sizeof(opkiln_load_options), so that later versions can append members. */
  const char* source; /* If set, `op` is the file name that this text gets. */
  /* Each is NULL, or an array that ends with NULL. */
  const char* const* defines; /* "NAME=VALUE", or "NAME" for 1. */
  const char* const* include_dirs;
  const char* const* flags;
} opkiln_load_options;

typedef struct opkiln_launch_shape {
  uint32_t grid[3]; /* With a 0 in it, nothing is launched. */
  uint32_t block[3];
  uint32_t shared_bytes;
} opkiln_launch_shape;

typedef struct opkiln_op opkiln_op;

const char* opkiln_version(void);

/* The message of this thread's last failure, valid until its next one. */
const char* opkiln_last_error(void);

/* `op` is a built-in's name, or the path of a source file or of a folder with op.toml. `options`
 * may be NULL. */
opkiln_status opkiln_load(const char* op, const opkiln_load_options* options, opkiln_op** loaded);

/* Takes NULL too. */
void opkiln_release(opkiln_op* op);

/* The name of the op's index-th function or kernel, or NULL after the last. */
const char* opkiln_function_name(const opkiln_op* op, size_t index);

/* Calls a host function. Its kernels go to `stream`, a CUstream or NULL. `result` may be NULL. */
opkiln_status opkiln_call(const opkiln_op* op, const char* function, const opkiln_value* arguments,
                          size_t count, void* stream, opkiln_value* result);

/* Queues a kernel, such as "saxpy" or "fill<float, 4>", on the GPU that its tensors are on. */
opkiln_status opkiln_launch(const opkiln_op* op, const char* kernel,
                            const opkiln_launch_shape* shape, const opkiln_value* arguments,
                            size_t count, void* stream);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif
