#pragma once

#include <opkiln_debug_synchronous.h>

#include_next <cub/device/device_run_length_encode.cuh>

CUB_NAMESPACE_BEGIN
struct DeviceRunLengthEncodeOfCub2 : DeviceRunLengthEncode {
  OPKILN_IGNORE_DEBUG_SYNCHRONOUS(DeviceRunLengthEncode, Encode)
  OPKILN_IGNORE_DEBUG_SYNCHRONOUS(DeviceRunLengthEncode, NonTrivialRuns)
};
CUB_NAMESPACE_END

#define DeviceRunLengthEncode DeviceRunLengthEncodeOfCub2
