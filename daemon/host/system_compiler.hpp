// The caller's $CXX, as it really is behind any wrapper.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "cache/digest.hpp"
#include "daemon/build/session.hpp"
#include "daemon/inputs/inputs.hpp"
#include "daemon/process.hpp"

namespace opkiln::daemon {

struct SystemCompiler {
  std::vector<std::string> command;  // $CXX may be several words, as in "ccache g++".
  std::string label;                 // "gcc 12.2.0"
  bool is_clang = false;
  cache::Digest fingerprint;
  Roots roots;  // Its own include folders.
  std::vector<std::string> library_dirs;
  std::vector<std::string> macros;  // The names that it predefines.
};

// The words of $CXX, or the first usual compiler on PATH, with the program's whole path. Empty if
// there is no such program.
std::vector<std::string> system_compiler_command(const client::Caller& caller);

// What that compiler does under `flags`, which must hold no include folders. The answer is
// remembered until one of its files changes. Throws Error if it does not work.
std::shared_ptr<const SystemCompiler> probe_system_compiler(const Session& session,
                                                            const std::vector<std::string>& command,
                                                            const std::vector<std::string>& flags);

// Runs it in the caller's environment, less what would change its output behind our back.
Command compiler_command(const Session& session, const std::vector<std::string>& command,
                         const std::vector<std::string>& arguments);

}  // namespace opkiln::daemon
