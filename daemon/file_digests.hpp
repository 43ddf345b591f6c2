// Digests of files, remembered for as long as stat proves that a file has not changed.
#pragma once

#include <optional>
#include <string>

#include "cache/digest.hpp"

namespace opkiln::daemon {

// Nothing if `path` is not a readable regular file. Follows links. Thread-safe.
std::optional<cache::Digest> file_digest(const std::string& path);

}  // namespace opkiln::daemon
