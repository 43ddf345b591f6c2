#include "client/runtime/gpus.hpp"

#include <array>

#include "base/error.hpp"
#include "client/runtime/driver.hpp"

namespace opkiln::client {
namespace {

GpuInfo describe_gpu(const cuda::Driver& driver, int index) {
  cuda::Ordinal device = 0;
  driver.device_get(&device, index);
  std::array<char, 256> name{};
  driver.device_get_name(name.data(), name.size() - 1, device);
  return {.name = name.data(), .capability = driver.capability(device)};
}

}  // namespace

GpuReport list_gpus() {
  GpuReport report;
  try {
    const cuda::Driver& driver = cuda::driver();
    report.driver = driver.version();
    driver.init(0);
    int count = 0;
    driver.device_get_count(&count);
    for (int index = 0; index < count; ++index) {
      report.gpus.push_back(describe_gpu(driver, index));
    }
    if (count == 0) {
      report.problem = "the CUDA driver sees no GPU";
    }
  } catch (const Error& error) {
    report.gpus.clear();
    report.problem = error.what();
  }
  return report;
}

}  // namespace opkiln::client
