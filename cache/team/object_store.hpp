// Named bytes on a server or in a shared folder.
#pragma once

#include <chrono>
#include <ctime>
#include <memory>
#include <optional>
#include <stop_token>

#include "base/spool.hpp"
#include "cache/team/remote.hpp"

namespace opkiln::cache {

using Clock = std::chrono::steady_clock;

// Both are for one request, and start again whenever it makes progress.
struct RetryPolicy {
  Clock::duration stall;     // How long one attempt may go without any.
  Clock::duration retrying;  // How long attempts are made.
  std::stop_token stop;

  // As multiples of OPKILN_REMOTE_TIMEOUT.
  static RetryPolicy of(const Access& access, int stall, int retrying, std::stop_token stop = {}) {
    const auto timeout = std::chrono::duration_cast<Clock::duration>(access.remote_timeout);
    return {stall * timeout, retrying * timeout, std::move(stop)};
  }

  // Throws RemoteFault if it is told to stop.
  void pause(Clock::duration time) const;
};

struct StoredObject {
  Spool bytes;
  std::time_t modified = 0;  // 0 if the server does not say.
};

// Why something may have looked absent though it is not.
struct Remark {
  std::string text;
  bool is_usual = false;  // As it is for a server to answer 403 for what it lacks.
};

// For one thread. Every call may throw RemoteFault.
class ObjectStore {
 public:
  static std::unique_ptr<ObjectStore> open(const Remote& remote, const RetryPolicy& retry_policy);
  virtual ~ObjectStore() = default;

  // Nothing if it is absent. Throws BadData as soon as it is known to be over `limit`.
  virtual std::optional<StoredObject> get(const std::string& name, std::size_t limit,
                                          Spool into = {}) = 0;

  // Stores an object that has the same meaning whoever writes it, so an existing one may stay.
  virtual void put(const std::string& name, const Spool& bytes) = 0;
  virtual void replace(const std::string& name, const Spool& bytes) = 0;
  // False if this store or user deletes nothing.
  virtual bool remove(const std::string& name) = 0;

  // Creates an object, unless another writer has taken the name. Of several that try at once, at
  // most one succeeds. A name can be taken before, or without, the object ever appearing.
  virtual bool claim(const std::string& name, const std::string& bytes) = 0;
  // Whether another writer has begun to claim it.
  virtual bool is_contested(const std::string& name) = 0;
  virtual bool is_taken(const std::string& name) = 0;
  // Removes the object and its claim.
  virtual void release(const std::string& name) = 0;

  // The names in a folder. Nothing if this store or user cannot list.
  virtual std::optional<Words> list(const std::string& folder) = 0;

  // Whether reads cost enough for an index to be worth keeping.
  virtual bool needs_index() const = 0;

  const Remark& remark() const { return m_remark; }

 protected:
  void note(Remark remark) { m_remark = std::move(remark); }

 private:
  Remark m_remark;
};

std::unique_ptr<ObjectStore> open_folder_store(const Remote& remote,
                                               const RetryPolicy& retry_policy);
std::unique_ptr<ObjectStore> open_http_store(const Remote& remote, const RetryPolicy& retry_policy);

// Between `least` and `most`, so that those who collided do not collide again.
Clock::duration random_time(Clock::duration least, Clock::duration most);

}  // namespace opkiln::cache
