#include "daemon/server/detach.hpp"

#include <fcntl.h>
#include <sched.h>
#include <sys/resource.h>

#include <csignal>
#include <cstring>

#include "base/error.hpp"
#include "base/file.hpp"
#include "base/process.hpp"

namespace opkiln::daemon {
namespace {

constexpr rlim_t k_usual_stack_bytes = 8 << 20;

void point_at_nothing(int fd) {
  const int nothing = open("/dev/null", O_RDWR);
  if (nothing != fd) {
    dup2(nothing, fd);
    close(nothing);
  }
}

void close_inherited_descriptors() {
  for (const std::string& path : paths_in("/proc/self/fd")) {
    if (const int fd = std::stoi(name_of(path)); fd > STDERR_FILENO) {
      close(fd);
    }
  }
  point_at_nothing(STDIN_FILENO);
  point_at_nothing(STDOUT_FILENO);
}

// What one job chose for itself must not bind the compiles of all others. Hard limits and a cpuset
// still confine us.
void leave_job_limits() {
  cpu_set_t every_core;
  std::memset(&every_core, 0xff, sizeof every_core);
  sched_setaffinity(0, sizeof every_core, &every_core);
  for (const auto resource :
       {RLIMIT_AS, RLIMIT_CPU, RLIMIT_DATA, RLIMIT_FSIZE, RLIMIT_NPROC, RLIMIT_STACK}) {
    rlimit limit{};
    getrlimit(resource, &limit);
    limit.rlim_cur =
        std::min(limit.rlim_max, resource == RLIMIT_STACK ? k_usual_stack_bytes : RLIM_INFINITY);
    setrlimit(resource, &limit);
  }
  // glibc took the size of threads' stacks from that limit when we started.
  pthread_attr_t threads;
  pthread_attr_init(&threads);
  pthread_attr_setstacksize(&threads, k_usual_stack_bytes);
  pthread_setattr_default_np(&threads);
}

}  // namespace

Detachment::Detachment() {
  close_inherited_descriptors();
  // An ignored signal stays so across exec, and with SIGCHLD there would be no child to wait for.
  for (int number = 1; number < NSIG; ++number) {
    signal(number, SIG_DFL);
  }
  Pipe readiness;
  const pid_t child = chdir("/") == 0 ? fork() : -1;
  if (child < 0) {
    fail_to_start("a process", errno);
  }
  if (child > 0) {
    readiness.writer = {};
    char nothing = 0;
    std::_Exit(read(readiness.reader.get(), &nothing, 1) == 0 ? 0 : 1);
  }
  m_holds_parent = std::move(readiness.writer);
  setsid();
  leave_job_limits();
}

void Detachment::ready() {
  point_at_nothing(STDERR_FILENO);
  m_holds_parent = {};
}

}  // namespace opkiln::daemon
