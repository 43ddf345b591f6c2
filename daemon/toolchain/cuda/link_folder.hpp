// Folders that hold only links. Each is named after them, appears whole and never changes.
#pragma once

#include "client/protocol/caller.hpp"

namespace opkiln::daemon {

// Each one's path in the folder, and its target. With the target "#!NAME" it is a script that the
// folder's link NAME interprets, so that resolving its path does not lead out of the folder.
using Links = std::map<std::string, std::string>;

// Makes it unless it is there, in a folder whose path ends in `kind`. Another `variant` of the same
// links gets another name. Empty if no folder can be written.
std::string folder_of_links(const client::Caller& caller, std::string_view kind, const Links& links,
                            const std::string& variant = "");

}  // namespace opkiln::daemon
