#pragma once

#include <string>
#include <string_view>

namespace opkiln::daemon {

// These throw client::Error, naming the path. A user's source has a lower size limit than a file
// that a build made. write_file is for builds, and creates missing folders.
std::string read_source(const std::string& path);
std::string read_file(const std::string& path);
void write_file(const std::string& path, std::string_view bytes);

// NVRTC takes one nowhere, and other compilers only at the very start.
std::string_view without_byte_order_mark(std::string_view text);

// With all links resolved; empty if there is no such file.
std::string real_path(const std::string& path);

}  // namespace opkiln::daemon
