// GET and PUT through libcurl, which is told everything and so reads nothing from our environment.
#pragma once

#include <string>

#include "cache/team/object_store.hpp"

namespace opkiln::cache {

struct HttpResponse {
  long status = 0;
  std::string body;

  bool is_success() const { return status / 100 == 2; }
};

// Both throw RemoteFault if no response comes. A GET throws BadData for a body over `limit`.
HttpResponse http_get(const Remote& remote, const Patience& patience, const std::string& name,
                      std::size_t limit);
HttpResponse http_put(const Remote& remote, const Patience& patience, const std::string& name,
                      const std::string& bytes);

}  // namespace opkiln::cache
