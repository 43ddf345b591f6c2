// Runs each compile as a Ray task. ray_driver.py submits it, and ray_task.py runs on the worker.
#include <poll.h>
#include <sys/socket.h>

#include "client/protocol/installation.hpp"
#include "daemon/compile/remote.hpp"
#include "daemon/executors/executors.hpp"
#include "daemon/executors/ray_driver.hpp"
#include "daemon/executors/remote_task.hpp"

namespace opkiln::daemon {
namespace {

// A cluster often has groups of workers with other images, and to learn that of one costs little.
constexpr int k_free_ray_tries = 16;

// A worker stops its own compiler in time, so this much later it is the worker that hangs.
constexpr Seconds k_ray_grace{60};

Environment ray_settings(const client::Caller& caller) {
  return {{"RAY_ADDRESS", variable(caller.environment, "RAY_ADDRESS").value_or("auto")}};
}

class RayTask : public RemoteTask {
 public:
  RayTask(const Session& session, const Resources& resources, const std::string& request)
      : RemoteTask(session, resources, request,
                   {"task", ray_settings(session.caller), k_free_ray_tries}) {}

 private:
  Attempt submit(const Words& excluded) override {
    const Descriptor driver = open_connection();
    checkpoint(false);
    session().trace("submitting a Ray task with num_cpus={} and memory={}", resources().cores,
                    resources().bytes);
    const std::string order = join(
        {std::to_string(resources().cores), std::to_string(resources().bytes), join(excluded, ","),
         opkiln_identity(), client::installation().command(), request_file(), reply_file()},
        std::string(1, '\0'));
    send(driver.get(), order.data(), order.size(), MSG_NOSIGNAL);  // A failure shows as its end.
    return await_end(driver);
  }

  Descriptor open_connection() const try {
    return connect_to_ray_driver(session());
  } catch (const Error& error) {
    give_up(error.what());
  }

  Attempt await_end(const Descriptor& driver) {
    Attempt attempt{.label = "a worker"};
    std::optional<ClusterQueue::Clock::time_point> start;
    for (pollfd readable{driver.get(), POLLIN, 0};; checkpoint(start.has_value())) {
      const auto now = ClusterQueue::Clock::now();
      if (start && now - *start > session().settings.compile_timeout + k_ray_grace) {
        attempt.reply = {NodeReply::lost, "the task never ended"};
        return attempt;
      }
      if (poll(&readable, 1, 50) <= 0) {
        continue;
      }
      std::string message(1 << 13, '\0');
      message.resize(std::max<ssize_t>(recv(driver.get(), message.data(), message.size(), 0), 0));
      const auto field = [&](const std::string& name) {
        return rest_of_line(message, "\n" + name + "=");
      };
      if (message.empty()) {
        return {"", attempt.label, {NodeReply::lost, "the connection to the cluster was lost"}};
      }
      if (!field("node").empty()) {
        attempt = {field("node"), field("label")};
      }
      if (field("event") != "started") {
        attempt.reply = reply_for(field("event"), field("why"));
        return attempt;
      }
      start = now;
    }
  }

  NodeReply reply_for(const std::string& event, const std::string& why) const {
    if (event == "infeasible") {
      give_up(why);
    }
    if (event == "done") {
      return decode_reply(read_file(reply_file(), k_remote_limit))
          .value_or(NodeReply{NodeReply::lost, "opkiln was killed"});
    }
    return {event == "unfit"           ? NodeReply::unfit_node
            : event == "out_of_memory" ? NodeReply::out_of_memory
                                       : NodeReply::lost,
            why};
  }
};

class RayExecutor : public Executor {
 public:
  std::string name() const override { return "Ray"; }
  int max_jobs() const override { return 128; }

  std::string problem(const client::Caller& caller) const override try {
    connect_to_ray_driver(Session(caller, Purpose::check));
    return "";
  } catch (const Error& error) {
    return fmt::format("OPKILN_EXECUTOR is ray, and {}", error.what());
  }

  std::string run(const Session& session, const Resources& resources, const std::string& toolchain,
                  const std::string& request) const override {
    return RayTask(session, resources, request).run(toolchain);
  }

  // A worker may have several opkilns, and tries the next if this one is not the sender's. Ray
  // enforces no task's memory, and itself reports a task that it kills for the node's.
  int run_helper(const Words& arguments) const override {
    return arguments == Words{opkiln_identity()} ? serve_request(0) : 1;
  }

  std::string rank(const Environment&) const override { return ""; }
};

}  // namespace

const Executor& ray_executor() {
  static const RayExecutor executor;
  return executor;
}

}  // namespace opkiln::daemon
