// TOML holds only Unicode, while paths, flags and sources are any bytes. In a string that is not
// UTF-8, each byte from 0x80 on is written as the private-use character U+10FF00 plus that byte.
#pragma once

#include <string>
#include <string_view>

namespace opkiln::daemon {

// With its quotes, on one line.
std::string toml_string(const std::string& bytes);

// The bytes that a parsed string stands for.
std::string bytes_of_toml(std::string_view text);

}  // namespace opkiln::daemon
