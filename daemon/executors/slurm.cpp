// Runs each compile as a Slurm step. The request goes in on the step's stdin and the reply comes
// back on its stdout, so the two machines need share no folder.
#include <array>

#include "base/bounded_cache.hpp"
#include "cache/compression.hpp"
#include "client/protocol/installation.hpp"
#include "client/protocol/limits.hpp"
#include "daemon/build/scratch_dir.hpp"
#include "daemon/build/session.hpp"
#include "daemon/executors/executors.hpp"
#include "daemon/executors/node.hpp"
#include "daemon/executors/srun_watcher.hpp"

namespace opkiln::daemon {
namespace {

using Moment = std::chrono::steady_clock::time_point;

constexpr std::string_view k_step_greeting = "opkiln step on ";
constexpr int k_most_step_attempts = 3;
constexpr std::chrono::minutes k_slurm_back_off{5};
constexpr SizeLimit k_step_limit{client::k_max_message_bytes, "a Slurm step. Split the source."};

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

// What this process's steps have shown of one allocation or partition.
class SlurmQueue {
 public:
  static std::shared_ptr<SlurmQueue> of(const Environment& environment) {
    static std::mutex mutex;
    static BoundedCache<std::string, std::shared_ptr<SlurmQueue>> queues(64);
    std::string name;
    for (const char* each : k_kept_slurm_variables) {
      name += variable(environment, each).value_or("") + "\n";
    }
    const std::lock_guard lock(mutex);
    auto queue = queues.find(name).value_or(std::make_shared<SlurmQueue>());
    queues.put(name, queue);
    return queue;
  }

  // A step counts as running until the result is destroyed.
  std::shared_ptr<void> note_running() {
    const std::lock_guard lock(m_mutex);
    ++m_running;
    return {this, [this](void*) {
              const std::lock_guard ending(m_mutex);
              --m_running;
              m_last_end = Moment::clock::now();
            }};
  }

  // While one of ours runs the queue is moving, however long the others wait.
  bool is_stuck(Moment submitted, Seconds wait_limit) {
    const std::lock_guard lock(m_mutex);
    const Moment now = Moment::clock::now();
    if (m_running == 0 && now - std::max(submitted, m_last_end) > wait_limit) {
      m_back_off_until = now + k_slurm_back_off;
    }
    return now < m_back_off_until;
  }

  void note_unfit(const std::string& toolchain, const std::string& node) {
    const std::lock_guard lock(m_mutex);
    m_unfit[{toolchain, node}] = Moment::clock::now() + k_slurm_back_off;
  }

  Words unfit_nodes(const std::string& toolchain) {
    const std::lock_guard lock(m_mutex);
    std::erase_if(m_unfit, [](auto& each) { return each.second < Moment::clock::now(); });
    Words nodes;
    for (const auto& [what, until] : m_unfit) {
      append(nodes, what.first == toolchain ? Words{what.second} : Words{});
    }
    return nodes;
  }

 private:
  std::mutex m_mutex;
  int m_running = 0;
  Moment m_last_end;
  Moment m_back_off_until;
  std::map<std::pair<std::string, std::string>, Moment> m_unfit;
};

class SlurmStep {
 public:
  SlurmStep(const Session& session, const Resources& resources, const std::string& request)
      : m_session(session), m_scratch(session.caller), m_resources(resources) {
    write_file(m_scratch / "request", cache::compress(request));
  }

  std::string run(const std::string& toolchain) {
    if (m_session.caller.program("srun").empty()) {
      give_up("cannot run srun, which is not on PATH");
    }
    Words lost;
    std::string why;
    for (int attempt = 0; attempt < k_most_step_attempts; ++attempt) {
      const Outcome outcome = submit(m_queue->unfit_nodes(toolchain) + lost);
      const std::string printed = read_file(m_scratch / "reply", k_step_limit);
      const std::string node = rest_of_line(printed, k_step_greeting);
      if (node.empty()) {
        give_up(fmt::format("{}srun says: {}", why, join(split(outcome.output, "\n"), " ")));
      }
      std::optional<NodeReply> reply = reply_in(printed);
      why = fmt::format("on {}, {}; ", node, reply ? reply->text : "the step was lost");
      if (!reply) {
        lost.push_back(node);
      } else if (reply->status == NodeReply::done) {
        m_session.trace("a step ran on {}", node);
        return std::move(reply->text);
      } else if (reply->status == NodeReply::unfit_node) {
        m_queue->note_unfit(toolchain, node);
      } else if (reply->status == NodeReply::out_of_memory) {
        m_resources.bytes *= 2;
      } else {
        throw RunLocally(why);
      }
    }
    give_up(why + "that was the last try");
  }

 private:
  [[noreturn]] void give_up(const std::string& why) const {
    m_session.access.warn(fmt::format("compiling here and not on Slurm: {}", why));
    throw RunLocally(why);
  }

  Words srun_arguments(const Words& excluded) const {
    Words words{"srun",
                "--nodes=1",
                "--ntasks=1",
                fmt::format("--cpus-per-task={}", m_resources.cores),
                fmt::format("--mem={}M", m_resources.bytes >> 20),
                "--mpi=none",
                "--chdir=/",
                "--export=PATH,LD_LIBRARY_PATH",
                "--quiet"};
    // A step would otherwise keep all of its node's share of the allocation to itself.
    if (variable(m_session.caller.environment, "SLURM_JOB_ID")) {
      append(words, {"--exact", "--gres=none"});
    }
    if (!excluded.empty()) {
      words.push_back("--exclude=" + join(excluded, ","));
    }
    return words + helper_command("step");
  }

  Outcome submit(const Words& excluded) {
    const std::string reply = m_scratch / "reply";
    write_file(reply, "");
    const Moment submitted = Moment::clock::now();
    std::shared_ptr<void> running;
    const auto checkpoint = [&] {
      m_session.checkpoint();
      if (!running && contains(head_of_file(reply, 1 << 16), k_step_greeting)) {
        running = m_queue->note_running();
      }
      if (!running && m_queue->is_stuck(submitted, m_session.settings.queue_timeout)) {
        give_up(fmt::format("its queue has not moved for {:g} s (see OPKILN_QUEUE_TIMEOUT)",
                            m_session.settings.queue_timeout.count()));
      }
    };
    checkpoint();
    const Words arguments = srun_arguments(excluded);
    m_session.trace("running {}", quote_words(arguments));
    try {
      // Killed outright, srun would leave its job behind.
      Outcome outcome =
          base::run({.arguments = helper_command("watch") + arguments,
                     .environment = environment_for_srun(m_session.caller.environment),
                     .timeout = std::chrono::days(1000),
                     .input = m_scratch / "request",
                     .printed = reply,
                     .checkpoint = checkpoint,
                     .ends_gracefully = true});
      m_queue->note_running();  // It may have been too quick for any checkpoint.
      return outcome;
    } catch (const Error& error) {
      give_up(error.what());
    }
  }

  static std::optional<NodeReply> reply_in(std::string_view printed) try {
    printed.remove_prefix(printed.find('\n', printed.find(k_step_greeting)) + 1);
    const auto frame = unpack_head(printed, PackedTag::text);
    return unpack<NodeReply>(cache::decompress(printed.substr(0, frame), k_step_limit.bytes));
  } catch (const BadData&) {
    return std::nullopt;
  }

  const Session& m_session;
  const ScratchDir m_scratch;
  Resources m_resources;
  std::shared_ptr<SlurmQueue> m_queue = SlurmQueue::of(m_session.caller.environment);
};

// Slurm passes output on by lines, and a site's prolog or epilog may add some.
int serve_step() {
  const Environment environment = client::current_environment();
  fmt::print("{}{}\n", k_step_greeting,
             variable(environment, "SLURMD_NODENAME").value_or("a node"));
  std::fflush(stdout);
  std::string request;
  std::array<char, 1 << 16> piece;
  while (const size_t size = std::fread(piece.data(), 1, piece.size(), stdin)) {
    request.append(piece.data(), size);
  }
  const std::uint64_t mebibytes =
      std::atoll(variable(environment, "SLURM_MEM_PER_NODE").value_or("").c_str());
  const NodeReply reply =
      answer_on_node(cache::decompress(request, k_step_limit.bytes), mebibytes << 20);
  fmt::print("{}\n", pack(cache::compress(pack(reply))));
  return 0;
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
