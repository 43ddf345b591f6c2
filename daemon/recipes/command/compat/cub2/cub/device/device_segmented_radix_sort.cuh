#pragma once

#include <opkiln_debug_synchronous.h>

#include_next <cub/device/device_segmented_radix_sort.cuh>

CUB_NAMESPACE_BEGIN
struct DeviceSegmentedRadixSortOfCub2 : DeviceSegmentedRadixSort {
  OPKILN_IGNORE_DEBUG_SYNCHRONOUS(DeviceSegmentedRadixSort, SortKeys)
  OPKILN_IGNORE_DEBUG_SYNCHRONOUS(DeviceSegmentedRadixSort, SortKeysDescending)
  OPKILN_IGNORE_DEBUG_SYNCHRONOUS(DeviceSegmentedRadixSort, SortPairs)
  OPKILN_IGNORE_DEBUG_SYNCHRONOUS(DeviceSegmentedRadixSort, SortPairsDescending)
};
CUB_NAMESPACE_END

#define DeviceSegmentedRadixSort DeviceSegmentedRadixSortOfCub2
