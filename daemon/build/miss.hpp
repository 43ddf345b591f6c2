#pragma once

#include "daemon/build/need.hpp"

namespace opkiln::daemon {

// Thrown in place of a compile that is not allowed.
class Miss : public Error {
 public:
  Miss(cache::Cache& cache, const Session& session, const Need& need);

  std::string missing;
  std::string reason;  // How the nearest record differs.

 private:
  Miss(const Need& need, const std::string& why);
};

}  // namespace opkiln::daemon
