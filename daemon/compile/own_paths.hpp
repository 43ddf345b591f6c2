// Builds are shared between folders, so __FILE__ holds none. Where the user's own files could tell,
// it holds whole paths as from the bare compiler, and the key covers the folders.
#pragma once

#include "daemon/toolchain/options.hpp"

namespace opkiln::daemon {

bool uses_own_path(const SourceSet& set);

// Those that can reach __FILE__ in the user's own files.
Words own_folders(const SourceSet& set);

}  // namespace opkiln::daemon
