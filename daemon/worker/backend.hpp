// LLVM's code generators, and LLD.
#pragma once

#include <string>
#include <vector>

namespace opkiln::daemon {

void enable_code_generators();

// Returns the linker's complaints, which are empty on success.
std::string link_library(const std::vector<std::string>& objects, const std::string& architecture,
                         const std::string& library);

}  // namespace opkiln::daemon
