#pragma once

#include <opkiln_debug_synchronous.h>

#include_next <cub/device/device_segmented_reduce.cuh>

CUB_NAMESPACE_BEGIN
struct DeviceSegmentedReduceOfCub2 : DeviceSegmentedReduce {
  OPKILN_IGNORE_DEBUG_SYNCHRONOUS(DeviceSegmentedReduce, ArgMax)
  OPKILN_IGNORE_DEBUG_SYNCHRONOUS(DeviceSegmentedReduce, ArgMin)
  OPKILN_IGNORE_DEBUG_SYNCHRONOUS(DeviceSegmentedReduce, Max)
  OPKILN_IGNORE_DEBUG_SYNCHRONOUS(DeviceSegmentedReduce, Min)
  OPKILN_IGNORE_DEBUG_SYNCHRONOUS(DeviceSegmentedReduce, Reduce)
  OPKILN_IGNORE_DEBUG_SYNCHRONOUS(DeviceSegmentedReduce, Sum)
};
CUB_NAMESPACE_END

#define DeviceSegmentedReduce DeviceSegmentedReduceOfCub2
