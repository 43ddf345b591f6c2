// Folders that hold only links. Each is named after them, appears whole and never changes.
#pragma once

#include "client/protocol/caller.hpp"

namespace opkiln::daemon {

using Links = std::map<std::string, std::string>;  // Each one's path in the folder, and its target.

// Makes it unless it is there, in a folder whose path ends in `kind`. Another `variant` of the same
// links gets another name. Empty if no folder can be written.
std::string folder_of_links(const client::Caller& caller, std::string_view kind, const Links& links,
                            const std::string& variant = "");

}  // namespace opkiln::daemon
