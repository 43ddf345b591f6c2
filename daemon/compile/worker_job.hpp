// What passes, in files, between the daemon and opkiln-worker, the program that holds Clang and
// LLD.
#pragma once

#include "client/protocol/signature.hpp"
#include "daemon/inputs/directives.hpp"

namespace opkiln::daemon {

enum class WorkerTask {
  build_host,   // Scan, compile and link, with no system header.
  scan_host,    // Scan for another compiler, whose include folders are among the arguments.
  scan_device,  // Scan CUDA source.
};

struct WorkerSource {
  std::string path;
  std::string text;  // Stands in for whatever is at `path`.

  OPKILN_FIELDS(path, text)
};

struct WorkerJob {
  WorkerTask task = WorkerTask::build_host;
  std::string architecture;
  std::vector<WorkerSource> sources;
  Words arguments;
  std::string instantiation;  // The one kernel to scan, in place of all.
  std::string library;        // Where build_host writes.

  OPKILN_FIELDS(task, architecture, sources, arguments, instantiation, library)
};

struct WorkerResult {
  std::string error;
  std::string needs_system_compiler;  // Why build_host cannot do it; else empty.
  std::string warnings;
  client::Functions functions;
  Words epilogues;  // For each source, the generated code to append to it.
  Words files_read;
  std::vector<Directive> header_tests;
  Words macros;  // Those that tell of CPU features.

  OPKILN_FIELDS(error, needs_system_compiler, warnings, functions, epilogues, files_read,
                header_tests, macros)
};

}  // namespace opkiln::daemon
