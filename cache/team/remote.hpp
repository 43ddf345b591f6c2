#pragma once

#include <string>

#include "cache/access.hpp"
#include "cache/digest.hpp"

namespace opkiln::cache {

// Where a caller's team store is and how to get in, from its settings and environment alone.
struct Remote {
  enum class Kind { folder, http, s3 };

  // Throws Error for a wrong setting.
  static Remote of(const Access& access);

  // Tells callers with different credentials apart, so that one's refusal is not another's.
  Digest identity() const;

  Kind kind = Kind::folder;
  std::string root;  // A path or URL. The only member that may be shown or stored.

  std::string user;  // For S3, the access key.
  std::string password;
  std::string token;  // A bearer token, or for S3 the session token.
  std::string region;

  std::string ca_file;
  std::string ca_folder;
  std::string proxy;
  std::string no_proxy;
};

}  // namespace opkiln::cache
