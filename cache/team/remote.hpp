#pragma once

#include <string>

#include "cache/access.hpp"
#include "cache/digest.hpp"

namespace opkiln::cache {

// The store is down, stalled, full or refusing, or there are no credentials to be had for it.
class RemoteFault : public Error {
 public:
  using Error::Error;
};

// Where a caller's team store is, and how to get in.
struct Remote {
  enum class Kind { folder, http, s3 };

  // From its settings and environment alone. Throws Error for a wrong setting.
  static Remote of(const Access& access);

  // With what AWS's files and roles add, which can take a while. Also throws RemoteFault.
  static Remote signed_in(const Access& access);

  // Tells callers with different credentials apart, so that one's refusal is not another's.
  static Digest identity(const Access& access);

  Kind kind = Kind::folder;
  // Only these four may be shown or stored.
  std::string root;    // A path or URL.
  std::string prefix;  // For S3, the end of `root` that lies inside the bucket.
  std::string queue;   // What uploads wait under. Signing in does not change it.
  std::string who;     // What kind of credentials it has, and where they came from.

  std::string user;  // For S3, the access key.
  std::string password;
  std::string token;  // A bearer token, or for S3 the session token.
  std::string region;

  std::string ca_file;
  std::string ca_folder;
  std::string proxy;
  std::string no_proxy;
};

// libcurl before 8.9 signs paths unencoded, so they may hold nothing that needs encoding.
bool is_plain_path(std::string_view path);

}  // namespace opkiln::cache
