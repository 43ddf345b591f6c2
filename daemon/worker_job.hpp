// What passes, in files, between the daemon and opkiln-worker, the program that holds Clang and
// LLD.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace opkiln::daemon {

enum class WorkerTask {
  build_host,   // Scan, compile and link, with no system header.
  scan_host,    // Scan for another compiler, whose include folders are among the arguments.
  scan_device,  // Scan CUDA source.
};

struct WorkerSource {
  std::string path;
  std::string text;  // Stands in for whatever is at `path`.
};

struct WorkerJob {
  WorkerTask task = WorkerTask::build_host;
  std::string architecture;
  std::vector<WorkerSource> sources;
  std::vector<std::string> arguments;
  std::string instantiation;  // The one kernel to scan, in place of all.
  std::string library;        // Where build_host writes.
};

struct WorkerResult {
  std::string error;
  std::string needs_system_compiler;   // Why build_host cannot do it; else empty.
  std::string functions;               // From encode_functions.
  std::vector<std::string> epilogues;  // For each source, the generated code to append to it.
  std::vector<std::string> files_read;
  std::vector<std::string> macros;  // Those that tell of CPU features.
};

std::string encode(const WorkerJob& job);
std::string encode(const WorkerResult& result);
WorkerJob decode_worker_job(std::string_view bytes);
WorkerResult decode_worker_result(std::string_view bytes);

}  // namespace opkiln::daemon
