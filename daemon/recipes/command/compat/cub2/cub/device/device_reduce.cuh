#pragma once

#include <opkiln_debug_synchronous.h>

#include_next <cub/device/device_reduce.cuh>

CUB_NAMESPACE_BEGIN
struct DeviceReduceOfCub2 : DeviceReduce {
  OPKILN_IGNORE_DEBUG_SYNCHRONOUS(DeviceReduce, ArgMax)
  OPKILN_IGNORE_DEBUG_SYNCHRONOUS(DeviceReduce, ArgMin)
  OPKILN_IGNORE_DEBUG_SYNCHRONOUS(DeviceReduce, Max)
  OPKILN_IGNORE_DEBUG_SYNCHRONOUS(DeviceReduce, Min)
  OPKILN_IGNORE_DEBUG_SYNCHRONOUS(DeviceReduce, Reduce)
  OPKILN_IGNORE_DEBUG_SYNCHRONOUS(DeviceReduce, ReduceByKey)
  OPKILN_IGNORE_DEBUG_SYNCHRONOUS(DeviceReduce, Sum)
};
CUB_NAMESPACE_END

#define DeviceReduce DeviceReduceOfCub2
