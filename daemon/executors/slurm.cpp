// Runs each compile as a Slurm step. The request goes in on the step's stdin and the reply comes
// back on its stdout, so the two machines need share no folder.
#include <array>

#include "client/protocol/installation.hpp"
#include "daemon/executors/executors.hpp"
#include "daemon/executors/remote_task.hpp"
#include "daemon/executors/srun_watcher.hpp"

namespace opkiln::daemon {
namespace {

constexpr std::string_view k_step_greeting = "opkiln step on ";

// These say where a step goes. The rest describe the caller's own job or step, such as its GPUs and
// its number of tasks, and srun would take them as requests.
constexpr std::array k_kept_slurm_variables{
    "SLURM_CONF",      "SLURM_CONF_SERVER", "SLURM_JWT",        "SLURM_JOB_ID",
    "SLURM_CLUSTERS",  "SLURM_PARTITION",   "SLURM_ACCOUNT",    "SLURM_QOS",
    "SLURM_TIMELIMIT", "SLURM_CONSTRAINT",  "SLURM_RESERVATION"};

Environment environment_for_srun(Environment environment) {
  std::erase_if(environment, [](const auto& entry) {
    const std::string& name = entry.first;
    const auto starts = [&](const char* prefix) { return name.starts_with(prefix); };
    return std::ranges::any_of(std::array{"SLURM_", "SRUN_", "SQUEUE_", "SCANCEL_"}, starts) &&
           std::ranges::count(k_kept_slurm_variables, name) == 0;
  });
  return environment;
}

Words helper_command(const std::string& action) {
  return {client::installation().command(), std::string(k_executor_command), "slurm", action};
}

Environment slurm_settings(const Environment& environment) {
  Environment settings;
  for (const char* name : k_kept_slurm_variables) {
    settings[name] = variable(environment, name).value_or("");
  }
  return settings;
}

class SlurmStep : public RemoteTask {
 public:
  SlurmStep(const Session& session, const Resources& resources, const std::string& request)
      : RemoteTask(session, resources, request,
                   {"step", slurm_settings(session.caller.environment)}) {}

 private:
  Attempt submit(const Words& excluded) override {
    if (session().caller.program("srun").empty()) {
      give_up("cannot run srun, which is not on PATH");
    }
    const Outcome outcome = run_srun(srun_arguments(excluded));
    const std::string printed = read_file(reply_file(), k_remote_limit);
    const std::string node = rest_of_line(printed, k_step_greeting);
    if (node.empty()) {
      give_up("srun says: " + join(split(outcome.output, "\n"), " "));
    }
    const size_t start = printed.find('\n', printed.find(k_step_greeting)) + 1;
    return {node, node,
            decode_reply(std::string_view(printed).substr(start))
                .value_or(NodeReply{NodeReply::lost, "the step was lost"})};
  }

  Words srun_arguments(const Words& excluded) const {
    Words words{"srun",
                "--nodes=1",
                "--ntasks=1",
                fmt::format("--cpus-per-task={}", resources().cores),
                fmt::format("--mem={}M", resources().bytes >> 20),
                "--mpi=none",
                "--chdir=/",
                "--export=PATH,LD_LIBRARY_PATH",
                "--quiet"};
    // A step would otherwise keep all of its node's share of the allocation to itself.
    if (variable(session().caller.environment, "SLURM_JOB_ID")) {
      append(words, {"--exact", "--gres=none"});
    }
    if (!excluded.empty()) {
      words.push_back("--exclude=" + join(excluded, ","));
    }
    return words + helper_command("step");
  }

  Outcome run_srun(const Words& arguments) try {
    checkpoint(false);
    session().trace("running {}", quote_words(arguments));
    bool has_started = false;
    const auto follow = [&] {
      has_started = has_started || contains(head_of_file(reply_file(), 1 << 16), k_step_greeting);
      checkpoint(has_started);
    };
    // Killed outright, srun would leave its job behind.
    return base::run({.arguments = helper_command("watch") + arguments,
                      .environment = environment_for_srun(session().caller.environment),
                      .timeout = std::chrono::days(1000),
                      .input = request_file(),
                      .printed = reply_file(),
                      .checkpoint = follow,
                      .ends_gracefully = true});
  } catch (const Error& error) {
    give_up(error.what());
  }
};

// Slurm passes output on by lines, and a site's prolog or epilog may add some.
int serve_step() {
  const Environment environment = client::current_environment();
  fmt::print("{}{}\n", k_step_greeting,
             variable(environment, "SLURMD_NODENAME").value_or("a node"));
  std::fflush(stdout);
  const std::uint64_t mebibytes =
      std::atoll(variable(environment, "SLURM_MEM_PER_NODE").value_or("").c_str());
  return serve_request(mebibytes << 20);
}

class SlurmExecutor : public Executor {
 public:
  std::string name() const override { return "Slurm"; }
  int max_jobs() const override { return 128; }

  std::string problem(const client::Caller& caller) const override {
    return caller.program("srun").empty()
               ? "OPKILN_EXECUTOR is slurm, and there is no srun. Add it to PATH."
               : "";
  }

  std::string run(const Session& session, const Resources& resources, const std::string& toolchain,
                  const std::string& request) const override {
    return SlurmStep(session, resources, request).run(toolchain);
  }

  int run_helper(const Words& arguments) const override {
    return arguments.at(0) == "watch" ? watch_srun({arguments.begin() + 1, arguments.end()})
                                      : serve_step();
  }

  // A batch script has a rank and a task count too, but no peers.
  std::string rank(const Environment& environment) const override {
    constexpr long long k_first_special_step = 0xFFFFFFF0;  // Batch, extern and interactive.
    const auto value = [&](const char* name) { return variable(environment, name).value_or(""); };
    const std::string step = value("SLURM_STEP_ID");
    const bool is_step = !step.empty() && step.find_first_not_of("0123456789") == step.npos &&
                         std::atoll(step.c_str()) < k_first_special_step;
    // A command typed in the shell of `srun --pty` runs in that one task alone.
    const bool is_typed =
        !value("SLURM_PTY_PORT").empty() && value("SLURM_TASK_PID") != std::to_string(getpid());
    return is_step && !is_typed ? value("SLURM_PROCID") + "/" + value("SLURM_STEP_NUM_TASKS") : "";
  }
};

}  // namespace

const Executor& slurm_executor() {
  static const SlurmExecutor executor;
  return executor;
}

}  // namespace opkiln::daemon
