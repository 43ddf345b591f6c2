// What the JITs have asked for: for `opkiln stats`, `opkiln explain --jits` and OPKILN_RECORD.
#pragma once

#include "daemon/build/builder.hpp"

namespace opkiln::daemon {

void note_jit_use(Builder& builder, const Session& session, const std::string& jit,
                  const cache::Record& record, bool was_compiled);

// A JIT hides what its compilers print, so these go to a file in the store as well.
void note_jit_miss(Builder& builder, const Session& session, const BuildRequest& request);
void note_jit_uncached(const Session& session, const std::string& what, std::string_view why);

// The latest of those notes, a line each.
std::string latest_jit_misses(const std::string& store);

}  // namespace opkiln::daemon
