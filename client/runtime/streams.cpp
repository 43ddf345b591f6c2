#include "client/runtime/streams.hpp"

#include <memory>

namespace opkiln::client {
namespace {

constexpr unsigned k_non_blocking = 1;
constexpr unsigned k_without_timing = 2;

using OwnedHandle = std::unique_ptr<void, cuda::Result (*)(cuda::Handle)>;

template <class Copy>
void copy_on_own_stream(const Copy& copy) {
  const cuda::Driver& driver = cuda::driver();
  cuda::Handle stream = nullptr;
  driver.stream_create(&stream, k_non_blocking);
  const OwnedHandle owned(stream, driver.stream_destroy.unchecked);
  copy(stream);
  driver.stream_synchronize(stream);
}

}  // namespace

void order_before(const Followers& followers, cuda::Handle stream) {
  const cuda::Driver& driver = cuda::driver();
  if (followers.has_unknown_stream && !is_capturing(stream)) {
    driver.stream_synchronize(stream);
  } else if (!followers.streams.empty()) {
    cuda::Handle event = nullptr;
    driver.event_create(&event, k_without_timing);
    const OwnedHandle owned(event, driver.event_destroy.unchecked);
    driver.event_record(event, stream);
    for (const cuda::Handle follower : followers.streams) {
      driver.stream_wait_event(follower, event, 0);
    }
  }
}

bool is_capturing(cuda::Handle stream) {
  int status = 0;
  cuda::driver().stream_is_capturing(stream, &status);
  return status != 0;
}

void copy_to_gpu(cuda::Address target, const void* source, std::size_t bytes) {
  copy_on_own_stream(
      [&](cuda::Handle stream) { cuda::driver().copy_to_device(target, source, bytes, stream); });
}

void copy_from_gpu(void* target, cuda::Address source, std::size_t bytes) {
  copy_on_own_stream(
      [&](cuda::Handle stream) { cuda::driver().copy_to_host(target, source, bytes, stream); });
}

}  // namespace opkiln::client
