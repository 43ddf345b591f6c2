#include "daemon/server/server.hpp"

#include <malloc.h>
#include <poll.h>
#include <sys/signalfd.h>
#include <sys/socket.h>

#include <array>
#include <csignal>
#include <set>
#include <thread>

#include "base/error.hpp"
#include "client/protocol/connection.hpp"
#include "daemon/server/answers.hpp"
#include "daemon/server/log.hpp"

namespace opkiln::daemon {
namespace {

using namespace std::chrono_literals;
using client::MessageKind;

constexpr int k_stall_seconds = 60;
constexpr int k_most_thread_attempts = 200;

// Must precede every thread, which inherits the mask.
Descriptor watch_signals() {
  sigset_t ending;
  sigemptyset(&ending);
  for (const int number : {SIGTERM, SIGINT, SIGHUP}) {
    sigaddset(&ending, number);
  }
  sigprocmask(SIG_SETMASK, &ending, nullptr);
  signal(SIGPIPE, SIG_IGN);
  signal(SIGXFSZ, SIG_IGN);
  return Descriptor(signalfd(-1, &ending, SFD_CLOEXEC));
}

// At a limit on threads or memory, others may be about to finish.
void start_thread(const std::function<void()>& work) {
  for (int attempt = 1;; ++attempt) {
    try {
      std::thread(work).detach();
      return;
    } catch (const std::system_error& error) {
      if (attempt == k_most_thread_attempts) {
        fail_to_start("a thread", error.code().value());
      }
      std::this_thread::sleep_for(10ms);
    }
  }
}

}  // namespace

class Server::Connection {
 public:
  explicit Connection(Descriptor socket) : m_socket(std::move(socket)) {
    const timeval limit{k_stall_seconds, 0};
    setsockopt(m_socket.get(), SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
  }

  // A client that was only suspended finds the connection closed, and asks again.
  std::optional<client::Message> receive() const {
    const auto deadline = Clock::now() + k_stall_seconds * 1s;
    return client::receive_message(m_socket.get(), [&] {
      if (Clock::now() > deadline) {
        shutdown(m_socket.get(), SHUT_RDWR);
      }
    });
  }

  bool has_hung_up(int timeout_ms = 0) const {
    pollfd hang_up{m_socket.get(), 0, 0};
    return poll(&hang_up, 1, timeout_ms) > 0;
  }

  void send(MessageKind kind, const std::vector<std::string_view>& parts) {
    const std::lock_guard lock(m_sending);
    // One request looks in the store several times, and meets the same fault each time.
    if (kind == MessageKind::warning && !m_warnings.emplace(parts.front()).second) {
      return;
    }
    if (!client::send_message(m_socket.get(), kind, parts)) {
      shutdown(m_socket.get(), SHUT_RDWR);
    }
  }

  // Uploads keep a session's callbacks after its connection has gone.
  static auto sender(std::weak_ptr<Connection> connection, MessageKind kind) {
    return [connection = std::move(connection), kind](const std::string& text) {
      if (const auto open = connection.lock()) {
        open->send(kind, {text});
      }
    };
  }

 private:
  Descriptor m_socket;
  std::mutex m_sending;
  std::set<std::string> m_warnings;
};

Server::Server(Listener& listener, const client::Settings& settings, bool follows_clients)
    : m_listener(listener),
      m_store(settings.cache_dir),
      m_follows_clients(follows_clients),
      m_signals(watch_signals()),
      m_builder(m_store, [this](const std::string& text) { log_line(m_store, text); }),
      m_idle_seconds(settings.idle_timeout.count()) {
  start_thread([this] { flush_regularly(); });
}

void Server::run() {
  log_line(m_store, "opkiln " OPKILN_VERSION " started");
  std::array<pollfd, 2> watched{{{m_listener.socket(), POLLIN, 0}, {m_signals.get(), POLLIN, 0}}};
  while (watched[1].revents == 0) {
    const bool woken = poll(watched.data(), watched.size(), m_idle_seconds < 2 ? 20 : 1000) > 0;
    if (woken) {
      accept_clients();
    } else if (is_idle()) {
      break;
    }
  }
  // First, so that `opkiln stats` finds either a daemon to ask or the counters written.
  m_builder.cache().flush();
  m_listener.withdraw();
  if (const std::string left = m_is_told_to_stop ? "" : m_builder.cache().await_uploads();
      !left.empty()) {
    log_line(m_store, left);
    client::tell_user(left);
  }
  m_builder.cache().flush();
  log_line(m_store, watched[1].revents == 0 ? "idle, so exiting" : "stopped");
  std::_Exit(0);
}

void Server::accept_clients() {
  Descriptor socket(accept4(m_listener.socket(), nullptr, nullptr, SOCK_CLOEXEC));
  if (!socket) {
    // Out of descriptors, the client waits in the backlog until others are done.
    std::this_thread::sleep_for(errno == EAGAIN ? 0ms : 10ms);
  } else if (!client::trusted_peer(socket.get())) {
    log_line(m_store, "refused a connection from another user");
  } else {
    ++m_connections;
    const std::shared_ptr<Connection> connection(new Connection(std::move(socket)),
                                                 [this](Connection* ended) {
                                                   delete ended;
                                                   m_last_active = Clock::now();
                                                   --m_connections;
                                                 });
    try {
      start_thread([this, connection] { serve(connection); });
    } catch (const Error& error) {
      connection->send(MessageKind::error, {error.what()});
    }
  }
}

void Server::serve(const std::shared_ptr<Connection>& connection) try {
  auto request = connection->receive();
  if (!request) {
    return;
  }
  switch (request->kind) {
    case MessageKind::flush:
      m_builder.cache().flush();
      [[fallthrough]];
    case MessageKind::status:
      connection->send(MessageKind::done, {});
      break;
    case MessageKind::uploads:
      give_uploads_time(*connection,
                        Session(unpack<client::Caller>(request->part(0)), Purpose::serve).access);
      connection->send(MessageKind::done, {});
      break;
    case MessageKind::stop:
      give_uploads_time(*connection, {});
      m_is_told_to_stop = true;
      connection->send(MessageKind::done, {});
      kill(getpid(), SIGTERM);
      // The connection closes with the process, which is how the client knows.
      std::this_thread::sleep_for(k_stall_seconds * 1s);
      break;
    default:
      serve_request(connection, *request);
  }
} catch (const std::exception& error) {
  connection->send(MessageKind::error, {error.what()});
}

void Server::serve_request(const std::shared_ptr<Connection>& connection,
                           client::Message& request) {
  Session session(unpack<client::Caller>(request.part(0)), Purpose::serve);
  session.reply = unpack<client::ReplyOptions>(request.part(2));
  session.is_abandoned = [&connection] { return connection->has_hung_up(); };
  session.progress = Connection::sender(connection, MessageKind::progress);
  session.access.warn = Connection::sender(connection, MessageKind::warning);
  if (m_follows_clients) {
    m_idle_seconds = session.settings.idle_timeout.count();
  }
  const std::shared_ptr<void> on_return(nullptr, [this](void*) { m_has_served = true; });
  const std::int64_t queued_before = m_builder.cache().uploader().queued();
  std::shared_ptr<void> lease;
  const std::string reply = answer(m_builder, session, request, lease);
  if (publishes(session.access) && m_builder.cache().uploader().queued() != queued_before) {
    connection->send(MessageKind::uploading, {});
  }
  connection->send(MessageKind::done, {reply});
  while (lease && !connection->has_hung_up(-1)) {
  }
}

void Server::give_uploads_time(Connection& connection, const cache::Access& access) {
  if (const std::string left = m_builder.cache().await_uploads(access); !left.empty()) {
    connection.send(MessageKind::warning, {left});
  }
}

// Apart from accepting, since a write may wait for another daemon's.
void Server::flush_regularly() {
  while (true) {
    std::this_thread::sleep_for(1s);
    if (m_has_served.exchange(false)) {
      m_builder.cache().flush();
      malloc_trim(0);
    }
  }
}

bool Server::is_idle() {
  const Seconds quiet = Clock::now() - m_last_active.load();
  return m_connections == 0 && (quiet.count() > m_idle_seconds || !m_listener.is_reachable()) &&
         !m_builder.is_busy();
}

}  // namespace opkiln::daemon
