// The libraries that an op links, found as the linker would find them.
#pragma once

#include <string>
#include <vector>

#include "daemon/build/key.hpp"
#include "daemon/host/system_compiler.hpp"
#include "daemon/inputs/compile_options.hpp"

namespace opkiln::daemon {

// `library` is as in CompileOptions. Empty if there is none.
std::string find_library(const std::string& library, const std::vector<std::string>& folders);

// Those of -L and LIBRARY_PATH.
std::vector<std::string> user_library_dirs(const CompileOptions& options,
                                           const client::Caller& caller);

bool is_shared(const std::string& path);

// Those in the user's folders go by content. A shared one also goes by its folder, which the op
// must remember in order to find it when it is loaded.
void add_libraries_to(Key& key, const CompileOptions& options, const client::Caller& caller);

std::vector<std::string> library_arguments(const CompileOptions& options,
                                           const client::Caller& caller);

// Those that the compiler finds in its own folders.
std::vector<Input> system_library_inputs(const CompileOptions& options,
                                         const SystemCompiler& compiler);

// The newest glibc whose symbols a shared object asks for, as 2036 for 2.36.
int glibc_needed_by(std::string_view library);

}  // namespace opkiln::daemon
