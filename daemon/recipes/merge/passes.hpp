// nvcc preprocesses a source once for the host and once for each GPU target. This runs those passes
// alone, and parts the package's own text from that of outside headers.
#pragma once

#include "daemon/build/session.hpp"
#include "daemon/recipes/merge/outside_headers.hpp"

namespace opkiln::daemon {

struct Pass {
  // A stretch of the package's own text, and the #include from outside that ends it.
  struct Part {
    std::string own_text;
    std::string include;  // The whole line. Empty for the compiler's own headers, and at the end.
    std::shared_ptr<const HeaderText> included;  // Null at the end.
  };

  std::string arch;  // The value of __CUDA_ARCH__. Empty for the host.
  std::vector<Part> parts;
  Words headers;  // Own ones and others, as the preprocessor spells them.
};

// `command` compiles one source, and has no -o. Own files are that one and those in `root`, which
// is a real path. Throws Unmergeable, also if the preprocessor fails.
std::vector<Pass> preprocess_passes(const Session& session, const Words& command,
                                    const std::string& root, HeaderTexts& known);

}  // namespace opkiln::daemon
