#include "client/protocol/control.hpp"

#include "base/error.hpp"
#include "client/protocol/connection.hpp"
#include "client/protocol/folders.hpp"
#include "client/protocol/settings.hpp"

namespace opkiln::client {
namespace {

// The daemon's process id, once it has answered and hung up.
std::optional<int> give_order(const Caller& caller, MessageKind order) {
  const Descriptor connection = connect_to(socket_path(caller, read_settings(caller).cache_dir));
  if (!connection || !send_message(connection.get(), order, {})) {
    return std::nullopt;
  }
  const int process_id = trusted_peer(connection.get()).value_or(0);
  const auto idle = [&, tenths = 0]() mutable {
    if (++tenths > 600) {
      fail("the daemon does not answer. End it with `kill -9 {}`; that is safe.", process_id);
    }
  };
  bool answered = false;
  while (receive_message(connection.get(), idle)) {
    answered = true;
  }
  return answered ? std::optional(process_id) : std::nullopt;
}

}  // namespace

std::optional<int> daemon_process_id(const Caller& caller) {
  return give_order(caller, MessageKind::status);
}

void flush_daemon(const Caller& caller) { give_order(caller, MessageKind::flush); }

bool stop_daemon(const Caller& caller) { return give_order(caller, MessageKind::stop).has_value(); }

}  // namespace opkiln::client
