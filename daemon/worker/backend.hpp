// LLVM's code generators, and LLD.
#pragma once

#include "base/text.hpp"

namespace opkiln::daemon {

void enable_code_generators();

// Returns the linker's complaints, which are empty on success.
std::string link_library(const Words& objects, const std::string& architecture,
                         const std::string& library);

}  // namespace opkiln::daemon
