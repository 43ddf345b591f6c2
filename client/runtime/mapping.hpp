// Loads shared objects from memory, so that neither a noexec cache nor eviction matters.
#pragma once

#include <string>
#include <string_view>

#include "client/descriptor.hpp"

namespace opkiln::client {

// Sealed bytes that can be given to dlopen. What was loaded outlives this object.
class MemoryFile {
 public:
  // `name` is what /proc/self/maps and profilers show.
  MemoryFile(const std::string& name, std::string_view bytes);

  const std::string& path() const { return m_path; }

 private:
  Descriptor m_descriptor;
  std::string m_path;
};

// A dlopen handle that stays valid for ever. Each digest is mapped once.
void* map_library(const std::string& name, std::string_view digest, std::string_view bytes);

}  // namespace opkiln::client
