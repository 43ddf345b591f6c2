#pragma once

#include <opkiln_debug_synchronous.h>

#include_next <cub/device/device_partition.cuh>

CUB_NAMESPACE_BEGIN
struct DevicePartitionOfCub2 : DevicePartition {
  OPKILN_IGNORE_DEBUG_SYNCHRONOUS(DevicePartition, Flagged)
  OPKILN_IGNORE_DEBUG_SYNCHRONOUS(DevicePartition, If)
};
CUB_NAMESPACE_END

#define DevicePartition DevicePartitionOfCub2
