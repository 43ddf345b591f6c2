#include "daemon/executors/srun_watcher.hpp"

#include <sys/wait.h>

#include <csignal>
#include <thread>

#include "base/file.hpp"
#include "base/process.hpp"
#include "client/protocol/caller.hpp"

namespace opkiln::daemon {
namespace {

constexpr int k_most_cancel_rounds = 15;

// Lets us find a submission without srun, which tells nobody its id.
class Submission {
 public:
  // A step has no comment, so its name tells it apart.
  Words srun_options() const {
    return m_allocation ? Words{"--job-name=" + m_tag}
                        : Words{"--job-name=opkiln", "--comment=" + m_tag};
  }

  // Returns whether Slurm may still have it.
  bool cancel() const try {
    const Words selection =
        m_allocation ? Words{"--steps", "--jobs=" + *m_allocation, "--format=%j %i"}
                     : Words{"--name=opkiln", fmt::format("--user={}", getuid()), "--all",
                             "--states=PENDING,CONFIGURING,RUNNING,SUSPENDED", "--format=%k %i"};
    const Outcome listing = run({Words{"squeue", "--noheader"} + selection, m_environment});
    const std::string id = rest_of_line(listing.output, m_tag + " ");
    if (!id.empty()) {
      run({{"scancel", id}, m_environment});
    }
    return !id.empty();
  } catch (const Error&) {
    return false;
  }

 private:
  const Environment m_environment = client::current_environment();
  const std::optional<std::string> m_allocation = variable(m_environment, "SLURM_JOB_ID");
  const std::string m_tag = "opkiln-" + unique_token();
};

// Signals to srun are not enough. It acts on the first two only, and those miss a task that has
// not yet started. If it is then killed, its job stays.
void cancel(const Submission& submission, std::optional<pid_t> srun) {
  for (int round = 0; round < k_most_cancel_rounds; ++round) {
    if (srun) {
      kill(*srun, round < 3 ? SIGTERM : SIGKILL);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(round == 0 ? 200 : 1000));
    srun = srun && waitpid(*srun, nullptr, WNOHANG) == 0 ? srun : std::nullopt;
    if (!submission.cancel() && !srun) {
      return;
    }
  }
}

}  // namespace

int watch_srun(Words command) {
  const Submission submission;
  const Words options = submission.srun_options();
  command.insert(command.begin() + 1, options.begin(), options.end());
  sigset_t awaited;
  sigset_t earlier;
  sigemptyset(&awaited);
  sigaddset(&awaited, SIGTERM);
  sigaddset(&awaited, SIGCHLD);
  sigprocmask(SIG_BLOCK, &awaited, &earlier);
  const pid_t srun = fork();
  if (srun < 0) {
    fail_to_start("srun", errno);
  }
  if (srun == 0) {
    sigprocmask(SIG_SETMASK, &earlier, nullptr);
    _exit(become(command, client::current_environment()));
  }
  int status = 0;
  while (waitpid(srun, &status, WNOHANG) == 0) {
    if (sigwaitinfo(&awaited, nullptr) == SIGTERM) {
      cancel(submission, srun);
      return 1;
    }
  }
  // The whole process group may have got the signal, or srun may have crashed.
  if (status != 0) {
    cancel(submission, std::nullopt);
  }
  return WIFEXITED(status) ? WEXITSTATUS(status) : 1;
}

}  // namespace opkiln::daemon
