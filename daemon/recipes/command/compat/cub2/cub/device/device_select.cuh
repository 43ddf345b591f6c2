#pragma once

#include <opkiln_debug_synchronous.h>

#include_next <cub/device/device_select.cuh>

CUB_NAMESPACE_BEGIN
struct DeviceSelectOfCub2 : DeviceSelect {
  OPKILN_IGNORE_DEBUG_SYNCHRONOUS(DeviceSelect, Flagged)
  OPKILN_IGNORE_DEBUG_SYNCHRONOUS(DeviceSelect, If)
  OPKILN_IGNORE_DEBUG_SYNCHRONOUS(DeviceSelect, Unique)
  OPKILN_IGNORE_DEBUG_SYNCHRONOUS(DeviceSelect, UniqueByKey)
};
CUB_NAMESPACE_END

#define DeviceSelect DeviceSelectOfCub2
