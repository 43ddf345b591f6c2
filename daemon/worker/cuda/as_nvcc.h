// What nvcc puts in front of every source.
#pragma clang system_header

#define __NVCC__ 1
#include <cuda_runtime.h>

#include "keywords.h"
