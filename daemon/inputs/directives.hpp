// What a source text could include, whichever way its conditionals go.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace opkiln::daemon {

struct Directive {
  std::string name;
  bool quoted = false;
  bool next = false;  // include_next
  bool test = false;  // __has_include
};

struct Directives {
  std::vector<Directive> includes;
  bool has_computed_include = false;  // #include MACRO
  std::string untrackable;            // Something that no key can cover, such as "__TIME__".
};

Directives scan_directives(std::string_view text);

// As "-DWHEN=__DATE__ uses __DATE__", if one of these flags does; else empty.
std::string untrackable_define(const std::vector<std::string>& defines);

}  // namespace opkiln::daemon
