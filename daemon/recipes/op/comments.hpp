// The comments above an op's functions, which are their help.
#pragma once

#include "client/protocol/signature.hpp"
#include "daemon/recipes/op/source_snapshot.hpp"

namespace opkiln::daemon {

// The record's functions, each with its comment from the files that it was built from.
client::Functions documented_functions(const cache::Record& record, const SourceSet& set);
client::Functions documented_functions(const cache::Record& record, const SourceSnapshot& snapshot);

}  // namespace opkiln::daemon
