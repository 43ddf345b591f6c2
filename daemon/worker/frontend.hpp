// Runs Clang in this process. Its headers take long to compile, so they stay behind this one.
#pragma once

#include <string>
#include <vector>

#include "daemon/compile/worker_job.hpp"
#include "daemon/worker/scanned.hpp"

namespace opkiln::daemon {

struct Complaint {
  std::string text;  // With its source line and notes.
  std::string file;
  unsigned line = 0;
  bool in_system_header = false;
  bool is_fatal = false;
  bool another_compiler_may_accept = false;  // A missing header, an unknown flag or a `throw`.
  bool is_missing_header = false;
};

struct FrontendResult {
  std::vector<Complaint> errors;
  std::vector<Scanned> functions;
  std::string warnings;
  Words files_read;
  std::vector<Directive> header_tests;
  Words macros;
  Words missing_headers;
};

// Skips function bodies. In CUDA it also skips headers that are not found, which may be of a
// toolkit that this machine lacks.
FrontendResult scan_source(const WorkerSource& source, const Words& arguments);

FrontendResult compile_source(const WorkerSource& source, const Words& arguments,
                              const std::string& object);

}  // namespace opkiln::daemon
