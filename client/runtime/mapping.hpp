// Loads shared objects, from the store's files where that works and else from memory.
#pragma once

#include "client/protocol/requests.hpp"

namespace opkiln::client {

// The path of a sealed memory file with these bytes, which stays open for debuggers to read.
// `name` is what /proc/self/maps and profilers show.
std::string make_memory_file(const std::string& name, std::string_view bytes);

// A dlopen handle that stays valid for ever, or null if the library came as a file that is no
// longer there. Each digest is mapped once.
void* map_library(const std::string& name, const ServedFile& library);

}  // namespace opkiln::client
