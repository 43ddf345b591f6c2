// Has the user's files preprocess as they would under g++ with no precompiled header, or refuses.
//
// torch's headers and the system's are trusted to mean the same in any order and to both compilers.
#pragma once

#include "daemon/worker/bindings/scope.hpp"

namespace opkiln::daemon {

// Two files that are read ahead of the source, in this order.
constexpr const char* k_gcc_macros_file = "/opkiln-headers/gcc-macros";
constexpr const char* k_defines_file = "/opkiln-command-line";

std::string gcc_macros_text(const BindingsJob& job, const HeaderIndex& index);
std::string defines_text(const BindingsJob& job);

void watch_preprocessing(clang::Preprocessor& preprocessor, const HeaderIndex& index,
                         SourceScope& scope, std::vector<Directive>& header_tests);

}  // namespace opkiln::daemon
