// docs/reference.md states these.
#pragma once

#include "base/file.hpp"

namespace opkiln::client {

constexpr std::size_t k_max_message_bytes = std::size_t{1} << 30;
constexpr SizeLimit k_source_limit{64 << 20, "a source file. Split it."};
constexpr SizeLimit k_output_limit{
    512 << 20, "what a build makes. Split the op, or pass its data as arguments."};

inline std::string read_source(const std::string& path) { return read_file(path, k_source_limit); }
inline std::string read_output(const std::string& path) { return read_file(path, k_output_limit); }

}  // namespace opkiln::client
