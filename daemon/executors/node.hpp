// The node's side of a remote compile, whichever executor has brought it there.
#pragma once

#include "base/file.hpp"
#include "base/packing.hpp"
#include "client/protocol/limits.hpp"

namespace opkiln::daemon {

constexpr SizeLimit k_remote_limit{client::k_max_message_bytes,
                                   "a remote compile. Split the source."};

struct NodeReply {
  enum Status { done, unfit_node, out_of_memory, failed, lost };

  Status status = done;
  std::string text;  // The result, or why there is none.

  OPKILN_FIELDS(status, text)
};

// Answers the request on stdin, on stdout, and stops early if nobody reads that any more.
// `granted_bytes` is the memory that the scheduler allows, or 0 if it sets no limit.
int serve_request(std::uint64_t granted_bytes);

// From text that starts with what serve_request() printed. Nothing if that is cut short.
std::optional<NodeReply> decode_reply(std::string_view printed);

}  // namespace opkiln::daemon
