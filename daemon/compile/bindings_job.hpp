// What passes between the daemon and `opkiln-worker --bindings`.
#pragma once

#include "daemon/compile/worker_job.hpp"

namespace opkiln::daemon {

// Clang sees the folders that the precompiled header is made from under these names, so the header
// holds no path of this machine's.
constexpr std::string_view k_mounts = "/opkiln-headers/";

inline std::string mount_point(size_t number) {
  return std::string(k_mounts) + std::to_string(number);
}

struct BindingsJob {
  WorkerSource source;
  Words arguments;
  Words mounted;  // The real folders, by number.
  std::string output;

  std::string header;  // The precompiled one. Without it, the job is to make it.
  Words library_dirs;  // The headers in these and in `mounted` are not the user's,
  Words own_dirs;      // unless one of these is nearer.
  Words gcc_macros;    // The lines of g++ -dM.
  Words defines;       // The -D and -U that the header was not made with.

  OPKILN_FIELDS(source, arguments, mounted, output, header, library_dirs, own_dirs, gcc_macros,
                defines)
};

struct BindingsResult {
  std::string refusal;  // Why there is no output.
  std::string warnings;
  Words files_read;  // By their real names. It has those of the header that the source includes.
  std::vector<Directive> header_tests;

  OPKILN_FIELDS(refusal, warnings, files_read, header_tests)
};

}  // namespace opkiln::daemon
