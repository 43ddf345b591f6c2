#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace opkiln::client {

// Leaves out empty pieces.
std::vector<std::string> split(std::string_view text, std::string_view separators);
std::string join(const std::vector<std::string>& pieces, std::string_view separator);

// What follows the first `start`, up to the end of that line. Empty if there is none.
std::string rest_of_line(std::string_view text, std::string_view start);

// The candidate that takes the fewest edits to reach from `word`.
std::string nearest(std::string_view word, const std::vector<std::string>& candidates);

// `path` as seen from `directory`. It keeps "..", which means something else behind a link.
std::string absolute(std::string_view path, std::string_view directory);
std::string parent_of(std::string_view path);
std::string name_of(std::string_view path);

}  // namespace opkiln::client
