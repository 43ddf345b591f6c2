#include "daemon/worker_job.hpp"

#include "client/packing.hpp"

namespace opkiln::daemon {

OPKILN_PACKED(WorkerSource, it.path, it.text)
OPKILN_PACKED(WorkerJob, it.task, it.architecture, it.sources, it.arguments, it.instantiation,
              it.library)
OPKILN_PACKED(WorkerResult, it.error, it.needs_system_compiler, it.functions, it.epilogues,
              it.files_read, it.macros)

std::string encode(const WorkerJob& job) { return client::write_packed(job); }
std::string encode(const WorkerResult& result) { return client::write_packed(result); }
WorkerJob decode_worker_job(std::string_view bytes) { return client::unpack<WorkerJob>(bytes); }
WorkerResult decode_worker_result(std::string_view bytes) {
  return client::unpack<WorkerResult>(bytes);
}

}  // namespace opkiln::daemon
