#include "client/runtime/driver.hpp"

#include <dlfcn.h>

#include "base/error.hpp"
#include "client/runtime/lazy.hpp"

namespace opkiln::client::cuda {
namespace {

constinit Immortal<Lazy<Driver>> g_driver;

template <class... Entries>
void resolve_optional(void* library, Entries&... entries) {
  ((entries.unchecked =
        reinterpret_cast<decltype(entries.unchecked)>(dlsym(library, entries.symbol))),
   ...);
}

template <class... Entries>
void resolve_required(void* library, Entries&... entries) {
  resolve_optional(library, entries...);
  for (const char* missing : {entries.unchecked == nullptr ? entries.symbol : nullptr...}) {
    if (missing != nullptr) {
      fail_for_lack_of(missing);
    }
  }
}

Driver open_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    fail("no CUDA driver ({}); install NVIDIA's driver, or give the container access to the GPU",
         dlerror());
  }
  Driver api;
  resolve_required(library, api.init, api.get_version, api.get_error_name, api.get_error_string,
                   api.device_get_count, api.device_get, api.device_get_name,
                   api.device_get_attribute, api.retain_primary_context, api.context_get_current,
                   api.context_get_device, api.context_push, api.context_pop, api.module_load,
                   api.module_get_function, api.kernel_get_attribute, api.kernel_set_attribute,
                   api.launch, api.allocate, api.exchange_capture_mode, api.stream_create,
                   api.stream_destroy, api.stream_wait_event, api.event_create, api.event_record,
                   api.event_destroy);
  resolve_optional(library, api.launch_cooperative, api.blocks_per_multiprocessor,
                   api.module_get_global, api.copy_to_device, api.copy_to_host, api.synchronize,
                   api.stream_synchronize, api.stream_is_capturing, api.launch_with_attributes,
                   api.allocate_async, api.free_async, api.stream_get_green_context);
  return api;
}

const char* remedy_for(Result result) {
  switch (result) {
    case 3:
      return "; CUDA does not work in a child that was forked after its parent used it, so start "
             "workers with 'spawn'";
    case 34:
      return "; this libcuda is the toolkit's stub, so take its folder off LD_LIBRARY_PATH";
    case 100:
    case 101:
      return "; check CUDA_VISIBLE_DEVICES and nvidia-smi";
    case 209:
    case 218:
    case 222:
      return "; `opkiln doctor` shows which toolchain suits this GPU and driver";
    case 700:
    case 716:
    case 719:
      return "; an earlier kernel may be at fault, unless CUDA_LAUNCH_BLOCKING=1 is set";
    case 701:
      return "; use a smaller block, or give the kernel __launch_bounds__";
    default:
      return "";
  }
}

}  // namespace

void fail_for_lack_of(const char* symbol) {
  fail("libcuda.so.1 has no {}; install an NVIDIA driver for CUDA 10.2 or later", symbol);
}

void fail_call(const char* symbol, Result result) {
  const char* name = nullptr;
  const char* text = nullptr;
  if (driver().get_error_name.unchecked(result, &name) != 0 ||
      driver().get_error_string.unchecked(result, &text) != 0) {
    fail("{} failed with CUDA error {}{}", symbol, result, remedy_for(result));
  }
  fail("{} failed with {} ({}){}", symbol, name, text, remedy_for(result));
}

int Driver::version() const {
  int value = 0;
  get_version(&value);
  return value;
}

int Driver::attribute(Attribute attribute, Ordinal device) const {
  int value = 0;
  device_get_attribute(&value, attribute, device);
  return value;
}

int Driver::capability(Ordinal device) const {
  return 10 * attribute(Attribute::capability_major, device) +
         attribute(Attribute::capability_minor, device);
}

const Driver& driver() { return g_driver->get(open_driver); }

}  // namespace opkiln::client::cuda
