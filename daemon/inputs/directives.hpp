// What a source text could include or ask about, whichever way its conditionals go.
#pragma once

#include "base/packing.hpp"

namespace opkiln::daemon {

struct Directive {
  std::string name;
  bool quoted = false;
  bool next = false;  // include_next
  bool test = false;  // __has_include

  OPKILN_FIELDS(name, quoted, next, test)
};

// A #define, or the condition of an #if, which has no name. Its comments are gone.
struct MacroLine {
  std::string name;
  Words parameters;
  std::string body;
};

struct Directives {
  std::vector<Directive> includes;
  std::vector<MacroLine> macro_lines;
  bool has_computed_include = false;  // #include MACRO
  // How many of `includes` could be the first that is taken, and whether a computed one could.
  size_t leading_includes = 0;
  bool starts_with_computed_include = false;
  // It uses __FILE__ for what may be more than a message.
  bool uses_own_path = false;
  std::string untrackable;      // Something that no key can cover, such as "__TIME__".
  std::string assembler_input;  // ".incbin" or ".include", if a string has one.
};

Directives scan_directives(std::string_view text);

// What a line does with a macro that tests for a header, as __has_include does.
struct HeaderTest {
  enum Kind {
    literal,    // It names the header.
    forwarded,  // It defines a macro that passes its own argument on.
    opaque,     // Only a preprocessor can tell which header is meant.
  };

  Kind kind;
  Directive header;
};

std::vector<HeaderTest> header_tests_in(const MacroLine& line, std::string_view macro);

}  // namespace opkiln::daemon
