// The headers that a build read, and the places where it found none, by folder number and not by
// path. A record serves wherever the same files, and the same gaps, are found under the same
// numbers: so a new header that would shadow an old one is a miss, and another checkout is a hit.
#pragma once

#include "base/packing.hpp"
#include "cache/digest.hpp"

namespace opkiln::daemon {

struct Root {
  enum Role : char {
    source = 's',     // A source file's folder, which only that file's "includes" search.
    quote = 'q',      // -iquote
    include = 'I',    // -I
    system = 'S',     // -isystem
    after = 'a',      // -idirafter
    toolchain = 't',  // Built into the compiler. These come last.
  };

  std::string path;
  Role role;
  std::string forced;          // The file in it that -include names, if it is listed for that.
  bool skips_prescan = false;  // As torch's are. Its headers are not looked at before a compile.
  std::optional<std::uint16_t> number_in_link;  // If that is not its position.

  // What the paths in it start with. To Clang, "//name" is not "/name".
  std::string prefix() const { return path.ends_with('/') ? path : path + "/"; }

  OPKILN_FIELDS(path, role, forced, skips_prescan, number_in_link)
};

// In search order.
using Roots = std::vector<Root>;

// A file or folder. Its name may hold "..".
struct RootedPath {
  static constexpr std::uint16_t k_absolute = 0xffff;

  std::uint16_t root = k_absolute;
  std::string name;

  std::string path(const Roots& roots) const;
  auto operator<=>(const RootedPath&) const = default;

  OPKILN_FIELDS(root, name)
};

// A text that the compiler is given as if it stood at `place`.
struct Source {
  RootedPath place;
  std::string text;

  OPKILN_FIELDS(place, text)
};

struct Input {
  enum State : char { file = 'f', missing = 'm', not_a_file = 'n' };

  RootedPath place;
  State state = file;
  cache::Digest digest;

  auto operator<=>(const Input&) const = default;
};

// Whether it leads elsewhere in each process, as /dev/stdin does.
bool is_per_process(const std::string& path);

// For each: the state, the root in 2 bytes (low first), a file's digest, the name and a NUL.
std::string encode_inputs(const std::vector<Input>& inputs);
std::vector<Input> decode_inputs(std::string_view bytes);

// Sorts encoded inputs, and drops repeats. A file that was seen to change stays there twice, so
// such a record never serves.
std::string tidy_inputs(std::string_view bytes);

// The first input that is no longer so, as "header util.h changed". Inputs under numbers that
// `roots` lacks are passed over, which is how a machine with no compiler checks the rest.
std::optional<std::string> first_change(std::string_view inputs, const Roots& roots);

}  // namespace opkiln::daemon
