#include "daemon/build/access.hpp"

#include <fmt/core.h>

namespace opkiln::daemon {

cache::Access make_access(const client::Caller& caller, const client::Settings& settings) {
  return {.max_size = settings.max_size,
          .base_cache = settings.base_cache,
          .remote = settings.remote,
          .remote_token = settings.remote_token,
          .remote_ca = settings.remote_ca,
          .remote_timeout = settings.remote_timeout,
          .signing_key = settings.signing_key,
          .trusted_keys = settings.trusted_keys,
          .environment = caller.environment,
          .warn = [](const std::string& warning) { fmt::print(stderr, "opkiln: {}\n", warning); }};
}

}  // namespace opkiln::daemon
