// The make rules that compilers write for -MD.
#pragma once

#include "base/text.hpp"

namespace opkiln::daemon {

// The prerequisites as they are spelled, and made absolute.
Words depfile_words(std::string_view text);
Words parse_depfile(std::string_view text, const std::string& directory);

std::string quoted_for_make(std::string path);

// Laid out as gcc does. `has_empty_rules` is -MP.
std::string format_depfile(const std::string& target, const Words& paths,
                           bool has_empty_rules = false);

}  // namespace opkiln::daemon
