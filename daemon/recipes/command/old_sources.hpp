// Flags that let a source compile as it did with an older torch, CUDA or C++ library. They follow
// from the compiler's errors, so a file that compiles as it is never gets any.
#pragma once

#include "daemon/recipes/command/line.hpp"

namespace opkiln::daemon {

struct CompatFix {
  Words flags;
  std::string notice;  // A sentence for the user.
};

// Those that `line` does not have yet. `toolkit_folders` are the ones that nvcc searches by itself.
std::vector<CompatFix> fixes_for_errors(std::string_view messages, const CommandLine& line,
                                        const Words& toolkit_folders, const std::string& directory);

}  // namespace opkiln::daemon
