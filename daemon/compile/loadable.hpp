// Whether the dynamic loader would find, in the caller's job, what a record says that it needs.
// Both answer as "needs libcudart.so.12, which ...", or with nothing if all is well.
#pragma once

#include "client/protocol/caller.hpp"

namespace opkiln::daemon {

// Flags and paths that name further folders to look in.
using LibraryHints = std::function<Words()>;

// It errs towards finding them, since a job can load a library from anywhere beforehand.
std::string missing_library(const client::Caller& caller, const Words& libraries,
                            const LibraryHints& hints);

std::string unmet_cxx_version(const client::Caller& caller, const Words& libraries);

}  // namespace opkiln::daemon
