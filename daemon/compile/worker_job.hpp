// What passes, in files, between the daemon and opkiln-worker, the program that holds Clang and
// LLD.
#pragma once

#include "client/protocol/signature.hpp"
#include "daemon/inputs/directives.hpp"

namespace opkiln::daemon {

enum class WorkerTask {
  build_host,        // Scan, compile and link, with no system header.
  scan_host,         // Scan for another compiler, whose include folders are among the arguments.
  scan_device,       // Scan CUDA source.
  list_definitions,  // Of a package's CUDA files, for `opkiln install --lazy`.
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
  std::string library;  // Where build_host writes.

  Words kernels;       // Instantiations to scan. An empty name stands for all that is declared.
  Words toolkit_dirs;  // The headers of the compiler that Clang imitates, which are not reported.

  OPKILN_FIELDS(task, architecture, sources, arguments, library, kernels, toolkit_dirs)
};

struct Definitions {
  std::string obstacle;   // Why the file must be loaded with its library; else empty.
  Words functions;        // The symbols of those that other files may call.
  Words imports;          // The symbols that it declares and does not define.
  Words kernels;          // By their qualified names.
  Words foreign_kernels;  // Those that it only declares.
  Words files_read;

  OPKILN_FIELDS(obstacle, functions, imports, kernels, foreign_kernels, files_read)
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

  Words addresses;  // For each function, C++ that gives its address, if any can.
  Words missing_headers;
  std::string unread;  // Clang's errors, if they kept it from understanding a declaration.
  std::vector<Definitions> definitions;

  OPKILN_FIELDS(error, needs_system_compiler, warnings, functions, epilogues, files_read,
                header_tests, macros, addresses, missing_headers, unread, definitions)
};

}  // namespace opkiln::daemon
