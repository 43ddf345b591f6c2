// A bucket's address and credentials, as botocore resolves them in aws_settings.py.
#pragma once

#include "cache/access.hpp"

namespace opkiln::cache {

struct AwsSettings {
  std::string bucket_url;
  std::string region;
  std::string ca_file;
  std::string method;  // Such as "iam-role". Empty if there are no credentials.
  std::string access_key;
  std::string secret_key;
  std::string session_token;
};

// Nothing where the environment says all that there is to know. An answer is remembered until its
// credentials are about to expire. Throws RemoteFault.
std::optional<AwsSettings> ask_botocore(const Access& access);

// Differs wherever the answer may, but for its expiry. It holds secrets.
std::string aws_settings_key(const Access& access);

}  // namespace opkiln::cache
