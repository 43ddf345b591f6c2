// What Triton, Inductor and CuTe compile or tune in the caller's own process. Each result is one
// record, whose artifact is its files by name.
#pragma once

#include "daemon/build/builder.hpp"

namespace opkiln::daemon {

// On a miss, `build_lock` makes others who ask for the same wait, for as long as it is held.
client::FoundFiles find_jit_files(Builder& builder, const Session& session,
                                  const client::FilesSpec& spec, std::shared_ptr<void>& build_lock);

// The first to be stored stay, so that all ranks use the same.
client::FoundFiles keep_jit_files(Builder& builder, const Session& session,
                                  const client::FilesSpec& spec);

// Where callers may keep copies. Empty if the store cannot hold files that get run.
std::string jit_files_folder(const Session& session);

}  // namespace opkiln::daemon
