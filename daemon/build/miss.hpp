#pragma once

#include "cache/cache.hpp"
#include "client/error.hpp"
#include "daemon/build/need.hpp"
#include "daemon/build/session.hpp"

namespace opkiln::daemon {

// Thrown in place of a compile that is not allowed.
class Miss : public client::Error {
 public:
  Miss(cache::Cache& cache, const Session& session, const Need& need);

  std::string missing;
  std::string reason;  // How the nearest record differs.

 private:
  Miss(const Need& need, const std::string& why);
};

// The objection to a record whose toolchain has another fingerprint.
Verdict toolchain_differs(const std::string& label, const cache::Record& record);

}  // namespace opkiln::daemon
