#include "daemon/build/session.hpp"

namespace opkiln::daemon {

Session::Session(client::Caller asking, Purpose wanted_for)
    : caller(std::move(asking)),
      settings(client::read_settings(caller)),
      access{.max_size = settings.max_size,
             .base_cache = settings.base_cache,
             .remote = settings.remote,
             .remote_token = settings.remote_token,
             .remote_ca = settings.remote_ca,
             .remote_timeout = settings.remote_timeout,
             .signing_key = settings.signing_key,
             .trusted_keys = settings.trusted_keys,
             .environment = settings.remote.empty() ? Environment() : caller.environment,
             .prewarm = wanted_for == Purpose::prewarm,
             .warn = [](const std::string& text) { fmt::print(stderr, "opkiln: {}\n", text); }},
      purpose(wanted_for) {}

void Session::checkpoint() const {
  if (is_abandoned()) {
    throw Abandoned();
  }
}

Outcome Session::run(Command command) const {
  trace("running {} in {}", quote_words(command.arguments), command.directory);
  command.timeout = settings.compile_timeout;
  command.checkpoint = [this] { checkpoint(); };
  return base::run(command);
}

}  // namespace opkiln::daemon
