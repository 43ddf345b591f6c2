#include "cache/team/object_store.hpp"

#include <condition_variable>
#include <random>

namespace opkiln::cache {

void RetryPolicy::pause(Clock::duration time) const {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(lock, stop, time, [] { return false; });
  if (stop.stop_requested()) {
    fail<RemoteFault>("the transfer was cancelled");
  }
}

std::unique_ptr<ObjectStore> ObjectStore::open(const Remote& remote,
                                               const RetryPolicy& retry_policy) {
  return remote.kind == Remote::Kind::folder ? open_folder_store(remote, retry_policy)
                                             : open_http_store(remote, retry_policy);
}

Clock::duration random_time(Clock::duration least, Clock::duration most) {
  std::random_device entropy;
  return Clock::duration(std::uniform_int_distribution(least.count(), most.count())(entropy));
}

}  // namespace opkiln::cache
