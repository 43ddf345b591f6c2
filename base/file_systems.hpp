// What kind of file system an existing path is on.
#pragma once

#include <string>

namespace opkiln::inline base {

// SQLite's locks and shared memory do not hold there.
bool is_on_network(const std::string& path);

// Also counts FUSE, as for sshfs, GlusterFS or a bucket, unless it is a container's own layers.
bool may_be_on_network(const std::string& path);

// Only this kernel can write there, so inotify sees every change.
bool is_on_local_disk(const std::string& path);

// For that many bytes, and then for the files of a usual build.
bool has_room(const std::string& path, std::size_t bytes = 0);

}  // namespace opkiln::inline base
