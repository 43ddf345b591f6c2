// The libraries that a link reads, found as the linker would find them.
#pragma once

#include "daemon/toolchain/options.hpp"

namespace opkiln::daemon {

// `library` is as in CompileOptions. Empty if there is none.
std::string find_library(const std::string& library, const Words& folders);

// Those of -L and LIBRARY_PATH.
Words user_library_dirs(const CompileOptions& options, const client::Caller& caller);

// By its name: libm.so and libm.so.6 are, and libmy.solver.a is not.
bool is_shared(const std::string& path);

// The folders that a link's inputs are numbered by: the user's, then any that the toolchain
// searches, and with those "/" for all else of the system's.
Roots link_roots(const CompileOptions& options, const Words& toolchain_dirs);

// The files in a linker's --dependency-file, made absolute.
Words parse_link_depfile(std::string_view text, const std::string& directory);

// What `options` name directly, for a linker that cannot say what it read.
Words named_library_files(const CompileOptions& options, const Roots& roots);

// The files whose code or text went into the output, with the members of thin archives, and each
// place where the linker would have found a library sooner.
std::vector<Input> link_inputs(const CompileOptions& options, const Roots& roots, Words files_read);

}  // namespace opkiln::daemon
