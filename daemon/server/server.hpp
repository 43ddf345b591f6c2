// Each connection gets a thread, so neither a compile nor a stalled client holds up another.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <string>

#include "client/protocol/wire.hpp"
#include "daemon/build/builder.hpp"
#include "daemon/server/listener.hpp"

namespace opkiln::daemon {

class Server {
 public:
  // With `follows_clients`, the idle timeout is that of the latest request.
  Server(Listener& listener, const client::Settings& settings, bool follows_clients);

  // Ends the process when idle, told to stop or signalled. Compiles in progress die with it, and
  // their clients turn to a new daemon. Uploads get a bounded time.
  [[noreturn]] void run();

 private:
  using Clock = std::chrono::steady_clock;
  class Connection;

  void accept_clients();
  void serve(const std::shared_ptr<Connection>& connection);
  void serve_request(const std::shared_ptr<Connection>& connection, client::Message& request);
  void give_uploads_time(Connection& connection, const cache::Access& access);
  void flush_regularly();
  bool is_idle();

  Listener& m_listener;
  std::string m_store;
  bool m_follows_clients;
  Descriptor m_signals;
  Builder m_builder;
  std::atomic<double> m_idle_seconds;
  std::atomic<int> m_connections = 0;
  std::atomic<Clock::time_point> m_last_active = Clock::now();
  std::atomic<bool> m_has_served = false;
  std::atomic<bool> m_is_told_to_stop = false;
};

}  // namespace opkiln::daemon
