// Reaching the daemon, and starting it when there is none.
#pragma once

#include <sys/un.h>

#include <string>
#include <string_view>
#include <vector>

#include "client/descriptor.hpp"
#include "client/protocol.hpp"
#include "client/requests.hpp"

namespace opkiln::client {

// Tells a daemon that a client started it, and where to listen.
constexpr const char* k_socket_variable = "_OPKILN_SOCKET";

sockaddr_un socket_address(const std::string& path);

// Empty if nothing listens there. Throws Error if another user does.
Descriptor connect_to(const std::string& path);

// Sends this process's Caller and `parts`, and returns the `done` message. Requests are
// idempotent, so one that loses its daemon is simply put to the next.
Message ask_daemon(MessageKind kind, std::vector<std::string_view> parts,
                   const Interrupted& interrupted);

}  // namespace opkiln::client
