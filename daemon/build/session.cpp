#include "daemon/build/session.hpp"

#include "base/process_facts.hpp"
#include "cache/limits.hpp"
#include "client/protocol/installation.hpp"
#include "client/protocol/launchers.hpp"

namespace opkiln::daemon {
namespace {

std::vector<Words> aws_helpers(const client::Caller& caller) {
  const std::string script = client::installation().aws_helper();
  return {{caller.python_prefix + "/bin/python3", script},
          {"python3", script},
          {"/usr/bin/python3", script}};
}

}  // namespace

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
             .directory = caller.directory,
             .aws_helpers =
                 settings.remote.starts_with("s3:") ? aws_helpers(caller) : std::vector<Words>(),
             .prewarm = wanted_for == Purpose::prewarm,
             .is_ahead = wanted_for == Purpose::prewarm || wanted_for == Purpose::check,
             .warn = [](const std::string& text) { fmt::print(stderr, "opkiln: {}\n", text); }},
      purpose(wanted_for) {}

int Session::job_limit() const {
  for (const char* name : {client::k_jobs_variable, "MAX_JOBS"}) {
    if (const int asked = std::atoi(variable(caller.environment, name).value_or("").c_str());
        asked > 0) {
      return asked;
    }
  }
  return usable_cores();
}

int Session::useful_width() const {
  return std::max<int>(job_limit(), executor != nullptr       ? executor->max_jobs()
                                    : settings.remote.empty() ? 1
                                                              : cache::k_transfers_at_once);
}

void Session::checkpoint() const {
  if (is_abandoned()) {
    throw Abandoned();
  }
}

Outcome Session::run(Command command) const {
  trace("running {} in {}", quote_words(command.arguments), command.directory);
  command.timeout = settings.compile_timeout;
  command.address_space = caller.address_space;
  command.checkpoint = [this] { checkpoint(); };
  return base::run(command);
}

}  // namespace opkiln::daemon
