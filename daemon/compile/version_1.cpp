// Records of version 1 serve unless a build like theirs could have read what they do not list.
#include "base/elf.hpp"
#include "base/file.hpp"
#include "daemon/compile/judge.hpp"
#include "daemon/inputs/include_walk.hpp"
#include "daemon/toolchain/libraries.hpp"

namespace opkiln::daemon {
namespace {

// They cover plain archives and objects that -l or a path names, in the folders that the compiler
// knows of. A shared library is read at each load.
std::optional<std::string> unlisted_library(const CompileUnit& link) {
  const CompileOptions& options = link.set.options;
  if (!options.linker_libraries.empty() || !options.linker_dirs.empty()) {
    return "the libraries behind -Wl";
  }
  for (const std::string& library : options.libraries) {
    const std::string path =
        find_library(library, options.library_dirs + link.toolchain.library_dirs);
    const std::string head = head_of_file(path, 8);
    const bool is_systems_script =
        is_shared(path) && (path.starts_with("/usr/lib") || path.starts_with("/lib"));
    const bool is_no_archive =
        library.starts_with("-Wl,") || contains(join(link.flags, " "), "-l:lib" + library + ".so");
    if (path.empty() ? !is_no_archive && !link.toolchain.library_dirs.empty()
                     : head != "!<arch>\n" && !head.starts_with(ELFMAG) && !is_systems_script) {
      return "the library " + library;
    }
  }
  return std::nullopt;
}

// Walks the user's headers again by today's rules, which must lead to no other file.
std::optional<std::string> unlisted_header(const CompileUnit& unit, const Words& listed) {
  const Roots roots = filtered(unit.set.roots, std::not_fn(&Root::skips_prescan));
  IncludeWalk walk =
      unit.kind == UnitKind::kernel_list ? IncludeWalk(roots) : IncludeWalk(roots, listed);
  walk.walk(unit.set.sources, unit.set.options.defines);
  if (!walk.assembler_input.empty() || !walk.untraced.empty()) {
    return "what the assembler or __has_include looked for";
  }
  const std::vector<FileStamp> stamps = stamps_of(listed);
  const std::set known(stamps.begin(), stamps.end());
  for (const auto& [path, stamp] : walk.stamps()) {
    if (!known.contains(stamp)) {
      return "the header " + path;
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::string> why_version_1_may_be_stale(const cache::Record& record,
                                                      const Expectation& expected) {
  const Roots& roots = expected.roots;
  Words listed;
  for (const auto& [place, state, digest] : decode_inputs(record.inputs)) {
    if (state == Input::file && (place.root < roots.size() ? !roots[place.root].skips_prescan
                                                           : place.name.starts_with('/'))) {
      listed.push_back(place.path(roots));
    }
  }
  for (const CompileUnit& unit : expected.units ? expected.units() : std::vector<CompileUnit>()) {
    const std::string& option = unit.set.options.unaccounted;
    const auto lacking = !option.empty()               ? "what " + option + " reads"
                         : unit.kind == UnitKind::link ? unlisted_library(unit)
                                                       : unlisted_header(unit, listed);
    if (lacking) {
      return "an earlier opkiln built it, and kept no note of " + *lacking;
    }
  }
  return std::nullopt;
}

}  // namespace opkiln::daemon
