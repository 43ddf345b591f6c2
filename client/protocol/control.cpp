#include "client/protocol/control.hpp"

#include <unistd.h>

#include <atomic>

#include "base/error.hpp"
#include "client/protocol/connection.hpp"
#include "client/protocol/folders.hpp"
#include "client/protocol/settings.hpp"

namespace opkiln::client {
namespace {

constexpr int k_tenths_until_notice = 30;

struct Publisher {
  Caller caller;
  pid_t process;  // A forked child inherits the exit handler.
};
std::atomic<const Publisher*> g_publisher;

// The daemon's process id, once it has answered and hung up.
std::optional<int> send_control(const Caller& caller, MessageKind kind) {
  const Descriptor connection = connect_to(socket_path(caller, read_settings(caller).cache_dir));
  if (!connection || !send_message(connection.get(), kind, {pack(caller)})) {
    return std::nullopt;
  }
  const int process_id = trusted_peer(connection.get()).value_or(0);
  const auto idle = [&, tenths = 0]() mutable {
    if (++tenths == k_tenths_until_notice && kind == MessageKind::uploads) {
      tell_user("waiting for uploads to the remote cache");
    }
    if (tenths > 600) {
      fail("the daemon does not answer. End it with `kill -9 {}`; that is safe.", process_id);
    }
  };
  bool answered = false;
  while (auto message = receive_message(connection.get(), idle)) {
    if (message->kind == MessageKind::warning) {
      tell_user(message->part(0));
    }
    answered = true;
  }
  return answered ? std::optional(process_id) : std::nullopt;
}

}  // namespace

std::optional<int> daemon_process_id(const Caller& caller) {
  return send_control(caller, MessageKind::status);
}

void flush_daemon(const Caller& caller) { send_control(caller, MessageKind::flush); }

void await_uploads(const Caller& caller) try {
  const Settings settings = read_settings(caller);
  if (!settings.remote.empty() && !settings.signing_key.empty()) {
    send_control(caller, MessageKind::uploads);
  }
} catch (const std::exception&) {
  // The uploads stay queued, and the job's own result must not change.
}

void await_uploads_at_exit(const Caller& caller) {
  const Publisher* const earlier = g_publisher;
  if (earlier != nullptr && earlier->process == getpid()) {
    return;
  }
  if (g_publisher.exchange(new Publisher{caller, getpid()}) == nullptr) {
    std::atexit([] {
      if (const Publisher* const publisher = g_publisher; publisher->process == getpid()) {
        await_uploads(publisher->caller);
      }
    });
  }
}

bool stop_daemon(const Caller& caller) {
  return send_control(caller, MessageKind::stop).has_value();
}

}  // namespace opkiln::client
