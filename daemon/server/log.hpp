#pragma once

#include <string>

namespace opkiln::daemon {

// Appends a line to daemon.log in the store, and to stderr. Never fails.
void log_line(const std::string& store, const std::string& text);

}  // namespace opkiln::daemon
