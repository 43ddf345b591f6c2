// Named bytes on a server or in a shared folder.
#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>

#include "base/error.hpp"
#include "cache/team/remote.hpp"

namespace opkiln::cache {

using Clock = std::chrono::steady_clock;

// The store is down, slow, full or refusing.
class RemoteFault : public Error {
 public:
  using Error::Error;
};

struct Patience {
  Clock::time_point deadline;  // Stores see it move.
  Clock::duration stall;       // How long one request may go without progress.
  std::stop_token stop;
};

// For one lookup or upload, in one thread. Every call may throw RemoteFault.
class ObjectStore {
 public:
  virtual ~ObjectStore() = default;

  // Nothing if it is absent. Throws BadData as soon as it is known to be over `limit`.
  virtual std::optional<std::string> get(const std::string& name, std::size_t limit) = 0;

  // Stores an object that has the same meaning whoever writes it, so an existing one may stay.
  virtual void put(const std::string& name, const std::string& bytes) = 0;
  virtual void replace(const std::string& name, const std::string& bytes) = 0;

  // Creates an object, unless another writer has taken the name. Of several that try at once, at
  // most one succeeds. A name can be taken before, or without, the object ever appearing.
  virtual bool claim(const std::string& name, const std::string& bytes) = 0;
  virtual bool is_taken(const std::string& name) = 0;

  // Whether reads cost enough for an index to be worth keeping.
  virtual bool needs_index() const = 0;
};

std::unique_ptr<ObjectStore> open_folder_store(const Remote& remote, const Patience& patience);
std::unique_ptr<ObjectStore> open_http_store(const Remote& remote, const Patience& patience);

}  // namespace opkiln::cache
