// The node's side of a remote compile, whichever executor has brought it there.
#pragma once

#include "base/packing.hpp"

namespace opkiln::daemon {

struct NodeReply {
  enum Status { done, unfit_node, out_of_memory, failed };

  Status status = done;
  std::string text;  // The result, or why there is none.

  OPKILN_FIELDS(status, text)
};

// `granted_bytes` is the memory that the scheduler allows, or 0 if that is not known.
NodeReply answer_on_node(const std::string& request, std::uint64_t granted_bytes);

}  // namespace opkiln::daemon
