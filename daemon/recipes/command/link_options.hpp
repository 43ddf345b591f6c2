// What a library's link must be like for its files to be deferred. Each of those is linked with the
// same options, and must then see all of its library's symbols.
#pragma once

#include "base/text.hpp"

namespace opkiln::daemon {

struct StaticRuntime {
  std::string archive;  // Empty if the link takes CUDA's runtime from elsewhere.
  Words functions;
};

// Throws Error, with the reason, if the link will not do.
StaticRuntime require_plain_link(const Words& command, const std::string& directory);

}  // namespace opkiln::daemon
