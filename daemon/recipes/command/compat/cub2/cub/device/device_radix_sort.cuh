#pragma once

#include <opkiln_debug_synchronous.h>

#include_next <cub/device/device_radix_sort.cuh>

CUB_NAMESPACE_BEGIN
struct DeviceRadixSortOfCub2 : DeviceRadixSort {
  OPKILN_IGNORE_DEBUG_SYNCHRONOUS(DeviceRadixSort, SortKeys)
  OPKILN_IGNORE_DEBUG_SYNCHRONOUS(DeviceRadixSort, SortKeysDescending)
  OPKILN_IGNORE_DEBUG_SYNCHRONOUS(DeviceRadixSort, SortPairs)
  OPKILN_IGNORE_DEBUG_SYNCHRONOUS(DeviceRadixSort, SortPairsDescending)
};
CUB_NAMESPACE_END

#define DeviceRadixSort DeviceRadixSortOfCub2
