#pragma once

#include "daemon/build/request.hpp"

namespace opkiln::daemon {

// Thrown in place of a compile that is not allowed.
class Miss : public Error {
 public:
  Miss(cache::Cache& cache, const Session& session, const BuildRequest& request);
  Miss(const std::string& message, std::string why) : Error(message), reason(std::move(why)) {}

  std::string reason;  // How the nearest record differs.

 private:
  Miss(const BuildRequest& request, const std::string& why);
};

}  // namespace opkiln::daemon
