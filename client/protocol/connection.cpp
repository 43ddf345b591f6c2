#include "client/protocol/connection.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <cstdio>
#include <cstring>
#include <thread>

#include "base/error.hpp"
#include "base/text.hpp"
#include "client/protocol/control.hpp"
#include "client/protocol/folders.hpp"
#include "client/protocol/installation.hpp"
#include "client/protocol/settings.hpp"

namespace opkiln::client {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr int k_most_lost_daemons = 20;
constexpr auto k_unresponsive_after = 8s;

// Keeps a wait interruptible, and never silent for long.
class Wait {
 public:
  explicit Wait(const Requester& requester) : m_requester(requester) {}

  void set_activity(std::string activity) { m_activity = std::move(activity); }

  void tick() {
    if (m_requester.interrupted && m_requester.interrupted()) {
      throw Error(ErrorKind::interrupted, "interrupted while " + m_activity);
    }
    if (const auto now = Clock::now(); now >= m_next_report && m_requester.reports_waiting) {
      tell_user(fmt::format("{} ({} s)", m_activity, (now - m_start) / 1s));
      m_next_report = now + 30s;
    }
  }

 private:
  const Requester& m_requester;
  std::string m_activity = "waiting for the daemon";
  Clock::time_point m_start = Clock::now();
  Clock::time_point m_next_report = m_start + 3s;
};

// Returns once the daemon listens or has given up. It detaches itself, and takes nothing of our
// environment, since it will serve other jobs too.
void spawn_daemon(const std::string& socket, const std::string& store) {
  Pipe complaints;
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, complaints.writer.get(), STDERR_FILENO);
  const std::string program = installation().command();
  const std::string socket_setting = fmt::format("{}={}", k_socket_variable, socket);
  const std::string store_setting = "OPKILN_CACHE_DIR=" + store;
  std::array<const char*, 4> arguments{program.c_str(), "daemon", "run", nullptr};
  std::array<const char*, 3> environment{socket_setting.c_str(), store_setting.c_str(), nullptr};
  pid_t child = 0;
  const int error =
      posix_spawn(&child, program.c_str(), &actions, nullptr, const_cast<char**>(arguments.data()),
                  const_cast<char**>(environment.data()));
  posix_spawn_file_actions_destroy(&actions);
  complaints.writer = {};
  if (error != 0) {
    fail_to_start(program, error);
  }
  // Not the pipe's end: a process that we fork meanwhile would hold it open.
  TEMP_FAILURE_RETRY(waitpid(child, nullptr, 0));
  fcntl(complaints.reader.get(), F_SETFL, O_NONBLOCK);
  std::array<char, 4096> text{};
  const ssize_t size = read(complaints.reader.get(), text.data(), text.size());
  if (size > 0 && !connect_to(socket)) {
    fail("the daemon did not start: {}", std::string_view(text.data(), size - 1));
  }
}

// The lock only spares a crowd of clients from each starting a process: daemons settle among
// themselves which one stays. So a lock that is held for long is ignored.
Descriptor connect_or_start(const std::string& socket, const std::string& store, Wait& wait) {
  if (Descriptor connection = connect_to(socket)) {
    return connection;
  }
  const std::string lock_path = parent_of(socket) + "/start.lock";
  const Descriptor lock(open(lock_path.c_str(), O_CREAT | O_RDWR | O_CLOEXEC, 0600));
  const auto timeout = Clock::now() + 5s;
  // Hundreds that poll quickly would take the cores from the daemon that they wait for.
  for (auto pause = 4ms;
       lock && flock(lock.get(), LOCK_EX | LOCK_NB) != 0 && Clock::now() < timeout;
       pause = std::min(pause * 2, 64ms)) {
    std::this_thread::sleep_for(pause);
    wait.tick();
    if (Descriptor connection = connect_to(socket)) {
      return connection;
    }
  }
  if (Descriptor connection = connect_to(socket)) {
    return connection;
  }
  spawn_daemon(socket, store);
  flock(lock.get(), LOCK_UN);
  return connect_to(socket);
}

// A daemon that was suspended with the job that started it keeps its socket, and never answers.
// So during a long wait it is asked for its status, and one that stays silent loses the socket.
class Watchdog {
 public:
  Watchdog(int connection, const std::string& socket)
      : m_connection(connection), m_socket(socket) {}

  void check() {
    if (Clock::now() < m_next_check) {
      return;
    }
    m_next_check = Clock::now() + k_unresponsive_after;
    char answer = 0;
    if (m_question && recv(m_question.get(), &answer, 1, MSG_DONTWAIT) < 0 && errno == EAGAIN) {
      // Another client may have replaced it already.
      if (trusted_peer(connect_to(m_socket).get()) == trusted_peer(m_question.get())) {
        unlink(m_socket.c_str());
      }
      shutdown(m_connection, SHUT_RDWR);
    } else if (m_question = connect_to(m_socket);
               trusted_peer(m_question.get()) == trusted_peer(m_connection)) {
      send_message(m_question.get(), MessageKind::status, {});
    } else {
      shutdown(m_connection, SHUT_RDWR);
    }
  }

 private:
  int m_connection;
  const std::string& m_socket;
  Descriptor m_question;
  Clock::time_point m_next_check = Clock::now() + 1s;
};

std::optional<Message> await_reply(int connection, const std::string& socket, Wait& wait,
                                   bool& is_uploading) {
  Watchdog watchdog(connection, socket);
  const auto idle = [&] {
    wait.tick();
    watchdog.check();
  };
  while (auto message = receive_message(connection, idle)) {
    switch (message->kind) {
      case MessageKind::progress:
        wait.set_activity(message->part(0));
        break;
      case MessageKind::warning:
        tell_user(message->part(0));
        break;
      case MessageKind::uploading:
        is_uploading = true;
        break;
      case MessageKind::error:
        throw Error(ErrorKind::failure, message->part(0));
      default:
        return message;
    }
  }
  return std::nullopt;
}

}  // namespace

void tell_user(std::string_view text) {
  std::fputs(fmt::format("opkiln: {}\n", text).c_str(), stderr);
}

sockaddr_un socket_address(const std::string& path) {
  sockaddr_un address{.sun_family = AF_UNIX};
  path.copy(address.sun_path, sizeof address.sun_path - 1);
  return address;
}

Descriptor connect_to(const std::string& path) {
  Descriptor connection(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!connection) {
    fail("cannot make a socket: {}. Raise the limit on open files.", std::strerror(errno));
  }
  // A suspended daemon's queue and buffers fill up, and would then block us for ever.
  const timeval timeout{k_unresponsive_after / 1s, 0};
  setsockopt(connection.get(), SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout);
  const sockaddr_un address = socket_address(path);
  if (TEMP_FAILURE_RETRY(connect(connection.get(), reinterpret_cast<const sockaddr*>(&address),
                                 sizeof address)) != 0) {
    return {};
  }
  if (!trusted_peer(connection.get())) {
    fail("another user is listening on {}. Remove that socket.", path);
  }
  return connection;
}

std::string ask_daemon(MessageKind kind, std::string_view spec, ReplyOptions options,
                       const Requester& requester, Descriptor* kept) {
  const Caller caller = requester.describe();
  const std::string store = read_settings(caller).cache_dir;
  Wait wait(requester);
  for (int lost = 0; lost < k_most_lost_daemons; ++lost) {
    const std::string socket = socket_path(caller, store);
    if (Descriptor connection = connect_or_start(socket, store, wait)) {
      // A daemon that refuses the request may answer and hang up before all of it is sent.
      send_message(connection.get(), kind, {pack(caller), spec, pack(options)});
      bool is_uploading = false;
      if (auto reply = await_reply(connection.get(), socket, wait, is_uploading)) {
        if (is_uploading && requester.awaits_uploads_at_exit) {
          await_uploads_at_exit(caller);
        }
        if (kept != nullptr) {
          *kept = std::move(connection);
        }
        return std::move(reply->part(0));
      }
    }
    std::this_thread::sleep_for(lost * 5ms);
    wait.tick();
  }
  fail(
      "opkiln's daemon died {} times during one request. See {}/daemon.log, and check whether the "
      "system kills it for memory.",
      k_most_lost_daemons, store);
}

}  // namespace opkiln::client
