#include "daemon/build/session.hpp"

#include "daemon/build/access.hpp"

namespace opkiln::daemon {

Session::Session(client::Caller asking, Purpose wanted_for)
    : caller(std::move(asking)),
      settings(client::read_settings(caller)),
      access(make_access(caller, settings)),
      purpose(wanted_for) {
  access.prewarm = purpose == Purpose::prewarm;
}

}  // namespace opkiln::daemon
