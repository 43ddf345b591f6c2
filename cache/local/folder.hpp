// A store holds code that gets run, so nobody else may be able to write it.
#pragma once

#include <string>

namespace opkiln::cache {

// Creates `directory` if it is missing, for its owner alone.
void make_private_folder(const std::string& directory);

// Throws Error unless only this user and root can write `path`. A missing path passes.
void require_private(const std::string& path);

// For a base store, whose owner the user chose to trust by naming it.
void require_not_world_writable(const std::string& path);

}  // namespace opkiln::cache
