// Reaching the daemon, and starting it when there is none.
#pragma once

#include <sys/un.h>

#include "base/descriptor.hpp"
#include "client/protocol/requests.hpp"
#include "client/protocol/wire.hpp"

namespace opkiln::client {

// Tells a daemon that a client started it, and where to listen.
constexpr const char* k_socket_variable = "_OPKILN_SOCKET";

// Unlike fmt::print, this does not throw if stderr is closed or its disk is full.
void tell_user(std::string_view text);

sockaddr_un socket_address(const std::string& path);

// Empty if nothing listens there. Throws Error if another user does.
Descriptor connect_to(const std::string& path);

// Returns the packed reply. Requests are idempotent, so one that loses its daemon is simply put to
// the next. With `kept`, the connection stays open in that.
std::string ask_daemon(MessageKind kind, std::string_view spec, ReplyOptions options,
                       const Requester& requester, Descriptor* kept = nullptr);

}  // namespace opkiln::client
