#include "daemon/executors/ray_driver.hpp"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <atomic>
#include <thread>

#include "base/bounded_cache.hpp"
#include "client/protocol/installation.hpp"
#include "daemon/build/scratch_dir.hpp"
#include "daemon/executors/cluster_queue.hpp"

namespace opkiln::daemon {
namespace {

constexpr int k_no_ray_status = 3;
constexpr Seconds k_least_connect_time{30};

// The caller's own first, then that of its `ray` command, then the one that has this opkiln.
Words pythons_of(const client::Caller& caller) {
  const std::string command = real_path(caller.program("ray"));
  Words paths;
  for (const std::string& name :
       {caller.python_prefix.empty() ? "python3" : caller.python_prefix + "/bin/python3",
        command.empty() ? "python3" : parent_of(command) + "/python3", std::string("python3"),
        client::installation().prefix + "/../../../../bin/python3"}) {
    if (const std::string path = caller.program(name);
        !path.empty() && std::ranges::count(paths, path) == 0) {
      paths.push_back(path);
    }
  }
  return paths;
}

class RayDriver {
 public:
  using Clock = ClusterQueue::Clock;

  explicit RayDriver(const Session& session)
      : m_pythons(pythons_of(session.caller)),
        m_environment(environment_for_ray(session.caller)),
        m_connect_time(std::max(session.settings.queue_timeout, k_least_connect_time)),
        m_folder(session.caller) {}

  static std::shared_ptr<RayDriver> of(const Session& session) {
    static std::mutex mutex;
    static BoundedCache<std::string, std::shared_ptr<RayDriver>> drivers(64);
    const std::string name = pack(environment_for_ray(session.caller));
    const std::lock_guard lock(mutex);
    auto driver = drivers.find(name).value_or(nullptr);
    if (!driver || (driver->has_ended() && Clock::now() >= driver->m_next_try)) {
      driver = std::make_shared<RayDriver>(session);
      std::thread([driver] { driver->run(); }).detach();
      drivers.put(name, driver);
    }
    return driver;
  }

  bool has_ended() const { return m_has_ended; }

  // Nothing while it is starting or ending. Throws Error if it could not start.
  Descriptor try_to_connect() const {
    if (has_ended() && !m_failure.empty()) {
      throw Error(m_failure);
    }
    // A socket's address is too short for some folders' paths.
    const Descriptor folder(open(m_folder.path().c_str(), O_PATH | O_CLOEXEC));
    sockaddr_un address{.sun_family = AF_UNIX};
    fmt::format("/proc/self/fd/{}/socket", folder.get())
        .copy(address.sun_path, sizeof address.sun_path - 1);
    Descriptor connection(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    if (!connection) {
      fail("cannot make a socket: {}. Raise the limit on open files.", std::strerror(errno));
    }
    const bool is_connected =
        connect(connection.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) == 0;
    return is_connected ? std::move(connection) : Descriptor();
  }

 private:
  // A failure stands for ten times as long as it took, so that a quick one is soon tried again, and
  // a slow one does not hold up every compile.
  void run() {
    std::string failure;
    try {
      failure = run_first_python_with_ray();
    } catch (const std::exception& error) {
      failure = error.what();
    }
    if (!has_listened()) {
      m_failure = failure;
      m_next_try = Clock::now() + std::min<Clock::duration>(10 * (Clock::now() - m_start),
                                                            ClusterQueue::k_back_off);
    }
    m_has_ended = true;
  }

  // Returns what it said last.
  std::string run_first_python_with_ray() {
    const auto checkpoint = [this] {
      if (!has_listened() && Clock::now() - m_start > m_connect_time) {
        fail("the cluster did not answer within {:g} s. Check RAY_ADDRESS, and `ray status`.",
             m_connect_time.count());
      }
    };
    const std::string script = client::installation().prefix + "/share/opkiln/ray_driver.py";
    for (const std::string& python : m_pythons) {
      // An isolated build's PYTHONPATH hides the environment's packages, unless -E ignores it.
      for (const char* options : {"-B", "-BE"}) {
        const Outcome outcome = base::run({.arguments = {python, options, script, m_folder.path()},
                                           .environment = m_environment,
                                           .directory = "/",
                                           .timeout = std::chrono::days(1000),
                                           .checkpoint = checkpoint,
                                           .ends_gracefully = true});
        if (outcome.status != k_no_ray_status) {
          const std::string said = rest_of_line(outcome.output, "opkiln: ");
          const Words lines = Words{"nothing"} + split(outcome.output, "\n");
          return said.empty() ? "Ray ended, and its last words were: " + lines.back() : said;
        }
      }
    }
    return fmt::format(
        "{} cannot import ray. Run `pip install 'opkiln[ray]'`, with the cluster's "
        "versions of Ray and Python.",
        m_pythons.empty() ? "python3" : m_pythons[0]);
  }

  // It makes its socket once the cluster has accepted it.
  bool has_listened() { return m_has_listened = m_has_listened || is_present(m_folder / "socket"); }

  const Words m_pythons;
  const Environment m_environment;
  const Seconds m_connect_time;
  const ScratchDir m_folder;
  const Clock::time_point m_start = Clock::now();
  bool m_has_listened = false;

  // Other threads read these two only once it has ended.
  std::string m_failure;
  Clock::time_point m_next_try;
  std::atomic<bool> m_has_ended = false;
};

}  // namespace

Environment environment_for_ray(const client::Caller& caller) {
  constexpr std::array k_names{"PATH",       "LD_LIBRARY_PATH", "HOME",          "TMPDIR",
                               "PYTHONPATH", "PYTHONHOME",      "PYTHONUSERBASE"};
  Environment environment;
  for (const auto& [name, value] : caller.environment) {
    const bool is_file = name == "RAY_AUTH_TOKEN_PATH" || name.starts_with("RAY_TLS_");
    if (name.starts_with("RAY_") || name.starts_with("GRPC_") || name.ends_with("_proxy") ||
        std::ranges::count(k_names, name) != 0) {
      environment[name] = is_file && !value.empty() ? absolute(value, caller.directory) : value;
    }
  }
  return environment;
}

Descriptor connect_to_ray_driver(const Session& session) {
  for (auto driver = RayDriver::of(session);;) {
    // One that ends for lack of work may do so just as we come.
    const bool had_ended = driver->has_ended();
    if (Descriptor connection = driver->try_to_connect()) {
      return connection;
    }
    driver = had_ended ? RayDriver::of(session) : driver;
    session.checkpoint();
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
}

}  // namespace opkiln::daemon
