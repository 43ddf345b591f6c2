#include <fmt/core.h>
#include <malloc.h>
#include <sys/resource.h>

#include "base/error.hpp"
#include "client/protocol/connection.hpp"
#include "client/protocol/control.hpp"
#include "client/protocol/folders.hpp"
#include "daemon/cli/commands.hpp"
#include "daemon/cli/report.hpp"
#include "daemon/server/detach.hpp"
#include "daemon/server/server.hpp"

namespace opkiln::daemon {
namespace {

void prepare_for_many_clients() {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = std::max<rlim_t>(files.rlim_cur, std::min<rlim_t>(files.rlim_max, 65536));
  setrlimit(RLIMIT_NOFILE, &files);
  // An arena for each thread of a crowd would stay with us for good.
  mallopt(M_ARENA_MAX, 2);
  // glibc would raise both after a large artifact, and malloc_trim spares the top of a second
  // arena.
  mallopt(M_MMAP_THRESHOLD, 4 << 20);
  mallopt(M_TRIM_THRESHOLD, 8 << 20);
}

int run_daemon(const Invocation& invocation) {
  const client::Caller& caller = invocation.caller;
  const auto given_socket = variable(caller.environment, client::k_socket_variable);
  // Never destroyed: after a failure the client must wait until the message is written.
  static Detachment* const detachment = given_socket ? new Detachment : nullptr;
  prepare_for_many_clients();
  const client::Settings settings = client::read_settings(caller);
  Listener listener(given_socket ? *given_socket : client::socket_path(caller, settings.cache_dir));
  if (!listener.is_listening()) {
    if (given_socket) {
      return 0;
    }
    fail("a daemon already serves {}. End it with `opkiln daemon stop`.", settings.cache_dir);
  }
  Server server(listener, settings, given_socket.has_value());
  if (detachment != nullptr) {
    detachment->ready();
  }
  server.run();
}

int show_daemon(const Invocation& invocation) {
  const std::string store = client::read_settings(invocation.caller).cache_dir;
  const auto process_id = client::daemon_process_id(invocation.caller);
  if (invocation.has("--json")) {
    print_json({{"running", process_id.has_value()},
                {"pid", process_id ? nlohmann::json(*process_id) : nlohmann::json()},
                {"socket", client::socket_path(invocation.caller, store)},
                {"store", store},
                {"log", store + "/daemon.log"}});
  } else if (process_id) {
    fmt::print("Process {} serves {}, and logs to daemon.log there.\n", *process_id, store);
  } else {
    fmt::print("No daemon serves {}. The next load will start one.\n", store);
  }
  return process_id ? 0 : 1;
}

int end_daemon(const Invocation& invocation) {
  fmt::print("{}\n",
             client::stop_daemon(invocation.caller) ? "Stopped." : "No daemon was running.");
  return 0;
}

}  // namespace

std::vector<Subcommand> daemon_commands() {
  return {
      {"daemon run",
       "Run the daemon in the foreground; otherwise it starts on demand",
       "OPKILN_IDLE_TIMEOUT=0 opkiln daemon run",
       {},
       run_daemon},
      {"daemon status",
       "Say whether the daemon runs, and exit with 1 if not",
       "opkiln daemon status --json",
       {k_json_option},
       show_daemon},
      {"daemon stop",
       "Stop the daemon, after up to 30 s for its uploads; running jobs are not harmed",
       "opkiln daemon stop",
       {},
       end_daemon},
  };
}

}  // namespace opkiln::daemon
