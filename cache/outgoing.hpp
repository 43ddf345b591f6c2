// The one way by which a record leaves this machine, for a team store or a bundle. Its readers get
// compiled code, and none of the user's text.
#pragma once

#include "base/spool.hpp"
#include "cache/record.hpp"

namespace opkiln::cache {

class Store;
struct Row;

// Without the compiler's messages, which quote source lines, and with digests in place of flags,
// defines and paths in its key's parts. It keeps its id.
Record redacted(Record record);

struct Outgoing {
  Record record;  // Redacted.
  Spool compressed;
  std::string objection;  // Why it must stay here, if it must.
};

// Nothing if the artifact is gone or damaged.
std::optional<Outgoing> prepare_to_share(Store& store, const Row& row);

}  // namespace opkiln::cache
