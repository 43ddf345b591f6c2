#pragma once

#include <opkiln_debug_synchronous.h>

#include_next <cub/device/device_histogram.cuh>

CUB_NAMESPACE_BEGIN
struct DeviceHistogramOfCub2 : DeviceHistogram {
  OPKILN_IGNORE_DEBUG_SYNCHRONOUS(DeviceHistogram, HistogramEven)
  OPKILN_IGNORE_DEBUG_SYNCHRONOUS(DeviceHistogram, HistogramRange)
};
CUB_NAMESPACE_END

#define DeviceHistogram DeviceHistogramOfCub2
