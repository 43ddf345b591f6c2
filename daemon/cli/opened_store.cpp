#include "daemon/cli/opened_store.hpp"

#include <fmt/core.h>

#include "client/protocol/control.hpp"

namespace opkiln::daemon {

OpenedStore::OpenedStore(const client::Caller& caller)
    : settings(client::read_settings(caller)),
      store(settings.cache_dir, cache::StoreMode::writable, [this](const std::string& message) {
        fmt::print(stderr, "opkiln: {}\n", message);
        damage.push_back(message);
      }) {
  client::flush_daemon(caller);
}

OpenedStore::~OpenedStore() {
  try {
    store.flush();
  } catch (const Error& error) {
    fmt::print(stderr, "opkiln: {}\n", error.what());
  }
}

}  // namespace opkiln::daemon
