// Where a caller's settings, store and daemon are.
#pragma once

#include <string>
#include <vector>

#include "client/caller.hpp"

namespace opkiln::client {

// The later one wins. Never in the working directory, since settings choose compilers and keys.
std::vector<std::string> config_files(const Caller& caller);

// `chosen` if there is one, else the default. Never on a network file system, where SQLite's locks
// and shared memory do not hold.
std::string store_dir(const Caller& caller, const std::string& chosen);

// A folder on this machine that only we can enter, for what need not outlive a reboot.
std::string runtime_dir(const Caller& caller);

// One in that folder for each opkiln build, mount namespace and store.
std::string socket_path(const Caller& caller, const std::string& store);

}  // namespace opkiln::client
