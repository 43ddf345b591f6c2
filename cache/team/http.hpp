// One request through libcurl, which is told everything and so reads nothing from our environment.
#pragma once

#include "cache/team/object_store.hpp"

namespace opkiln::cache {

struct HttpRequest {
  std::string method;
  std::string url;
  const Spool* upload = nullptr;
  std::size_t limit = 0;  // For the body of a success.
};

struct HttpResponse {
  long status = 0;          // 0 if no whole response came.
  std::string fault;        // Why none did.
  bool is_passing = false;  // Another attempt may fare better.
  std::chrono::seconds retry_after{0};
  std::string complaint;      // The body, unless it is a success.
  std::string bucket_region;  // Where S3 says that the bucket is.

  StoredObject object;
  std::string version;  // The object's ETag, if a download that was cut can go on.

  bool is_success() const { return status / 100 == 2; }
};

std::string percent_encoded(const std::string& text);

// One attempt. `response` is that of the attempt before, if any, and gets the new one. Throws
// BadData for a body over the limit.
void attempt_http(const Remote& remote, const RetryPolicy& retry_policy, const HttpRequest& request,
                  HttpResponse& response);

}  // namespace opkiln::cache
