#pragma once

#include <opkiln_debug_synchronous.h>

#include_next <cub/device/device_scan.cuh>

CUB_NAMESPACE_BEGIN
struct DeviceScanOfCub2 : DeviceScan {
  OPKILN_IGNORE_DEBUG_SYNCHRONOUS(DeviceScan, ExclusiveScan)
  OPKILN_IGNORE_DEBUG_SYNCHRONOUS(DeviceScan, ExclusiveScanByKey)
  OPKILN_IGNORE_DEBUG_SYNCHRONOUS(DeviceScan, ExclusiveSum)
  OPKILN_IGNORE_DEBUG_SYNCHRONOUS(DeviceScan, ExclusiveSumByKey)
  OPKILN_IGNORE_DEBUG_SYNCHRONOUS(DeviceScan, InclusiveScan)
  OPKILN_IGNORE_DEBUG_SYNCHRONOUS(DeviceScan, InclusiveScanByKey)
  OPKILN_IGNORE_DEBUG_SYNCHRONOUS(DeviceScan, InclusiveSum)
  OPKILN_IGNORE_DEBUG_SYNCHRONOUS(DeviceScan, InclusiveSumByKey)
};
CUB_NAMESPACE_END

#define DeviceScan DeviceScanOfCub2
