#include "daemon/op/worker_run.hpp"

#include <array>
#include <fstream>

#include "client/error.hpp"
#include "client/installation.hpp"
#include "daemon/files.hpp"
#include "daemon/process.hpp"

namespace opkiln::daemon {

std::vector<WorkerSource> worker_sources(const SourceSet& set) {
  std::vector<WorkerSource> sources;
  for (const Source& source : set.sources) {
    sources.push_back({source.place.path(set.roots), source.text});
  }
  return sources;
}

WorkerResult run_worker(const Session& session, const WorkerJob& job, const ScratchDir& scratch,
                        const std::string& what) {
  write_file(scratch / "job", encode(job));
  check_compiled(
      run({.arguments = {client::installation().worker(), scratch / "job", scratch / "result"},
           .directory = scratch.path(),
           .timeout = session.settings.compile_timeout}),
      "compile " + what);
  WorkerResult result = decode_worker_result(read_file(scratch / "result"));
  if (!result.error.empty()) {
    const bool lacks_header = result.error.find("' file not found") != std::string::npos;
    client::fail("cannot compile {}:\n{}{}", what, result.error,
                 lacks_header ? "Add its folder to include_dirs, or to op.toml's `includes`." : "");
  }
  return result;
}

// The linker has hashed the program's contents into a note, which spares each new daemon reading
// all of it. Only a file that has no such note near its start is read.
cache::Digest worker_fingerprint() {
  using namespace std::string_view_literals;
  constexpr auto k_sha1_note = "\4\0\0\0\24\0\0\0\3\0\0\0GNU\0"sv;
  const std::string path = client::installation().worker();
  std::array<char, 4096> page{};
  std::ifstream(path, std::ios::binary).read(page.data(), page.size());
  const std::string_view start(page.data(), page.size());
  const size_t note = start.find(k_sha1_note);
  return note != std::string_view::npos
             ? cache::Digest::of(start.substr(note + k_sha1_note.size(), 20))
             : file_digest(path).value_or(cache::Digest{});
}

}  // namespace opkiln::daemon
