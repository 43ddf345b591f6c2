#include "daemon/build/session.hpp"

#include "client/text.hpp"
#include "daemon/access.hpp"

namespace opkiln::daemon {

Session::Session(client::Caller asking, Purpose wanted_for)
    : caller(std::move(asking)),
      settings(client::read_settings(caller)),
      access(make_access(caller, settings)),
      purpose(wanted_for) {
  access.prewarm = purpose == Purpose::prewarm;
}

std::string Session::scratch_parent() const {
  return client::absolute(client::variable(caller.environment, "TMPDIR").value_or("/tmp"),
                          caller.directory);
}

}  // namespace opkiln::daemon
