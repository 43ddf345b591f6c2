// Where a caller's settings, store and daemon are.
#pragma once

#include <string>
#include <vector>

#include "client/protocol/caller.hpp"

namespace opkiln::client {

// opkiln's folder in the one that the variable names. Empty unless that or HOME is an absolute
// path.
std::string xdg_dir(const Caller& caller, const char* name, const char* under_home);

// `path`, or the deepest folder above it that exists.
std::string nearest_existing(std::string path);

// The later one wins. Never in the working directory, since settings choose compilers and keys.
std::vector<std::string> config_files(const Caller& caller);

// `chosen` if there is one, else the default. Never on a network file system, where SQLite's locks
// and shared memory do not hold.
std::string store_dir(const Caller& caller, const std::string& chosen);

// The default store if it is there and can only be read, as in a container's image; else empty.
std::string frozen_store_dir(const Caller& caller);

// A folder on this machine that only we can enter, for what need not outlive a reboot.
std::string runtime_dir(const Caller& caller);

// One that only we can enter, on a disk with room for a build if there is any.
std::string temporary_dir(const Caller& caller);

// One in the runtime folder for each installation of opkiln, mount namespace and store.
std::string socket_path(const Caller& caller, const std::string& store);

// In a folder that everyone can write, such as a Kubernetes emptyDir, a store gets a subfolder.
std::string own_part_of(const std::string& folder);

}  // namespace opkiln::client
