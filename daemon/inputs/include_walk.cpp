#include "daemon/inputs/include_walk.hpp"

#include <unistd.h>

#include <utility>

#include "base/error.hpp"
#include "client/protocol/limits.hpp"

namespace opkiln::daemon {
namespace {

RootedPath beside(const RootedPath& includer, const std::string& name) {
  const size_t slash = includer.name.rfind('/');
  return {includer.root, includer.name.substr(0, slash + 1) + name};
}

auto size_and_time(const FileStamp& stamp) {
  return std::pair(stamp.size, stamp.modified_ns / 1'000'000'000);
}

// Every rank of a job walks the same headers, before the compile and after it.
std::shared_ptr<const Directives> directives_of(const std::string& path,
                                                const cache::Digest& digest) {
  static BoundedCache<cache::Digest, std::shared_ptr<const Directives>> known(200'000);
  auto directives = known.find(digest).value_or(nullptr);
  if (!directives) {
    const std::string text = client::read_source(path);
    directives = std::make_shared<Directives>(scan_directives(text));
    if (cache::file_digest(path) == digest) {
      known.put(digest, directives,
                1 + directives->includes.size() + directives->macro_lines.size());
    }
  }
  return directives;
}

}  // namespace

IncludeWalk::IncludeWalk(Roots roots, const Words& files_read)
    : m_roots(std::move(roots)), m_read(std::in_place) {
  for (const std::string& path : files_read) {
    if (const auto stamp = file_stamp(path)) {
      m_read->emplace(stamp->device, stamp->inode);
      m_read_by_size_and_time.emplace(size_and_time(*stamp), path);
    } else {
      untrackable = path + " went away while it was compiled";
    }
  }
}

void IncludeWalk::walk(const std::vector<Source>& sources, const Words& defines,
                       const Words& unnamed) {
  for (std::string define : defines) {
    const RootedPath flag{.name = define};
    define.replace(std::min(define.find('='), define.size()), 1, " ").replace(0, 2, "#define ");
    visit(flag, std::make_shared<Directives>(scan_directives(define)));
  }
  for (const Source& source : sources) {
    const auto directives = std::make_shared<Directives>(scan_directives(source.text));
    for (size_t index = 0; index < directives->leading_includes; ++index) {
      note_precompiled(candidates(directives->includes[index], source.place), ".gch");
    }
    visit(source.place, directives);
  }
  for (size_t index = 0; index < m_roots.size(); ++index) {
    if (const RootedPath forced{static_cast<std::uint16_t>(index), m_roots[index].forced};
        !forced.name.empty()) {
      note_precompiled({forced}, ".gch");
      note_precompiled({forced}, ".pch");
      note(forced, file_stamp(forced.path(m_roots)));
    }
  }
  visit_pending();
  if (!assembler_input.empty()) {
    m_computing_includers.insert(sources.at(0).place);  // The assembler looks there first.
  }
  std::ranges::for_each(unnamed, [this](const std::string& path) { reach(path); });
  while (trace_header_tests()) {
  }
}

void IncludeWalk::add_tests(const std::vector<Directive>& tests) {
  for (const RootedPath& asker : std::exchange(untraced, {})) {
    std::ranges::for_each(tests, [&](const Directive& test) { search(test, asker); });
  }
  visit_pending();
}

// The name that such a file was asked for by is lost. It is what follows one of the folders that
// could have been searched, so each of those is tried from each place that could have asked.
void IncludeWalk::reach(const std::string& path) {
  const auto stamp = file_stamp(path);
  const auto is_reached = [&] { return m_reached.contains({stamp->device, stamp->inode}); };
  if (!stamp || is_reached()) {
    return;
  }
  std::set<std::string> names;
  const auto try_folder = [&](const std::string& folder) {
    if (path.starts_with(folder)) {
      names.insert(path.substr(folder.size()));
    }
  };
  std::ranges::for_each(m_roots, [&](const Root& root) { try_folder(root.prefix()); });
  for (const RootedPath& includer : m_computing_includers) {
    try_folder(beside(includer, "").path(m_roots));
  }
  for (const std::string& name : names) {
    search({.name = name}, {});
    for (const RootedPath& includer : m_computing_includers) {
      search({.name = name, .quoted = true}, includer);
    }
  }
  // Nothing tells whether the compiler was given this very path or found it beside a source. In the
  // second case another checkout would read its own copy, so both must be as they are now.
  if (!is_reached()) {
    note({.name = path}, stamp);
    for (std::size_t index = 0; index < m_roots.size(); ++index) {
      if (const Root& root = m_roots[index];
          root.role == Root::source && path.starts_with(root.prefix())) {
        note({static_cast<std::uint16_t>(index), path.substr(root.prefix().size())}, stamp);
      }
    }
  }
  visit_pending();
}

// Libraries wrap __has_include in macros of their own, and use those in other files. Returns
// whether it found another such macro or another file, and so must look again.
bool IncludeWalk::trace_header_tests() {
  const size_t known = m_testers.size() + m_scanned.size();
  for (const auto& [macro, hides_header] : m_testers) {
    for (const auto& [place, directives] : m_scanned) {
      for (const MacroLine& line : directives->macro_lines) {
        for (auto [kind, header] : header_tests_in(line, macro)) {
          if (kind == HeaderTest::literal && !hides_header) {
            header.next = macro != "__has_include";  // A wrapper may be of either kind.
            search(header, place);
          } else if (!line.name.empty()) {
            m_testers.emplace(line.name, hides_header || kind == HeaderTest::opaque);
          } else if (role_of(place) != Root::toolchain) {
            untraced.insert(place);
          }
        }
      }
    }
  }
  visit_pending();
  return m_testers.size() + m_scanned.size() > known;
}

std::vector<Input> IncludeWalk::inputs() const {
  return transformed(m_inputs, [](auto& entry) { return entry.second; });
}

Root::Role IncludeWalk::role_of(const RootedPath& place) const {
  return place.root == RootedPath::k_absolute ? Root::include : m_roots[place.root].role;
}

// g++ passes over a #pragma once header that equals an earlier one in bytes and time, and does not
// report it. It would read it if either changed.
bool IncludeWalk::was_read(const std::string& path, const FileStamp& stamp) const {
  const auto [first, last] = m_read_by_size_and_time.equal_range(size_and_time(stamp));
  return !m_read || m_read->contains({stamp.device, stamp.inode}) ||
         std::any_of(first, last, [&](auto& twin) {
           return cache::file_digest(twin.second) == cache::file_digest(path);
         });
}

// Compilers search -idirafter last, and move a -I folder that is also a system folder to the
// latter's position. A file found in either may yet be shadowed from further down our list.
bool IncludeWalk::ends_search(const RootedPath& place) const {
  if (place.root == RootedPath::k_absolute) {
    return true;
  }
  const Root& root = m_roots[place.root];
  const auto repeats_it = [&](const Root& later) { return later.path == root.path; };
  return root.role == Root::source ||
         (root.role != Root::after &&
          std::none_of(m_roots.begin() + place.root + 1, m_roots.end(), repeats_it));
}

std::vector<RootedPath> IncludeWalk::candidates(const Directive& directive,
                                                const RootedPath& includer) const {
  if (directive.name.starts_with('/')) {
    return {{.name = directive.name}};
  }
  std::vector<RootedPath> places;
  if (directive.quoted) {
    places.push_back(beside(includer, directive.name));
  }
  for (size_t index = 0; index < m_roots.size(); ++index) {
    const Root::Role role = m_roots[index].role;
    if (role != Root::source && (role != Root::quote || directive.quoted)) {
      places.push_back({static_cast<std::uint16_t>(index), directive.name});
    }
  }
  return places;
}

void IncludeWalk::search(const Directive& directive, const RootedPath& includer) {
  const std::string origin =
      directive.quoted ? fmt::format("{} {}", includer.root, beside(includer, "").name) : "";
  if (!m_searched
           .insert(
               fmt::format("{}{}{}\n{}", directive.next, directive.test, origin, directive.name))
           .second) {
    return;
  }
  std::vector<std::pair<RootedPath, std::optional<FileStamp>>> tried;
  bool matters = directive.test || !m_read;
  for (RootedPath& place : candidates(directive, includer)) {
    const std::string path = place.path(m_roots);
    const auto stamp = file_stamp(path);
    const bool found = stamp && (directive.test || was_read(path, *stamp));
    const bool is_last = found && !directive.next && ends_search(place);
    matters |= found;
    tried.emplace_back(std::move(place), stamp);
    if (is_last) {
      break;
    }
  }
  // An include that led to nothing that was read stood in a branch that was not taken.
  if (matters) {
    for (const auto& [place, stamp] : tried) {
      note(place, stamp);
    }
  }
}

void IncludeWalk::note(const RootedPath& place, const std::optional<FileStamp>& stamp) {
  if (!stamp) {
    note_gap(place);
    return;
  }
  if (m_inputs.contains(place)) {
    return;
  }
  const std::string path = place.path(m_roots);
  m_stamps.emplace(path, *stamp);
  m_reached.emplace(stamp->device, stamp->inode);
  const auto digest = cache::file_digest(path);
  m_inputs.emplace(place, Input{place, Input::file, digest.value_or(cache::Digest{})});
  // Headers that include each other through ".." would otherwise grow ever longer names.
  const FileStamp folder = folder_stamp(parent_of(path)).value_or(FileStamp{});
  if (digest && was_read(path, *stamp) &&
      m_visited.emplace(place.root, FileStamp{folder.device, folder.inode}, name_of(path)).second) {
    m_pending.push_back(place);
  }
}

// gcc looks for a precompiled first header in each place before the header itself. It reports
// neither that file nor the headers in it. torch's `use_pch` leaves one among headers that nobody
// edits.
void IncludeWalk::note_precompiled(const std::vector<RootedPath>& places, const char* ending) {
  for (const RootedPath& header : m_read ? places : std::vector<RootedPath>{}) {
    const RootedPath place{header.root, header.name + ending};
    const std::string path = place.path(m_roots);
    if (access(path.c_str(), F_OK) != 0) {
      note_gap(place);
    } else if (place.root != RootedPath::k_absolute && m_roots[place.root].skips_prescan &&
               file_stamp(path)) {
      note(place, file_stamp(path));
    } else {
      untrackable = path + " may stand in for its header";
    }
    const auto stamp = file_stamp(header.path(m_roots));
    if (stamp && was_read(header.path(m_roots), *stamp) && ends_search(header)) {
      break;
    }
  }
}

// One missing folder stands for all the names under it, which keeps hits quick.
void IncludeWalk::note_gap(const RootedPath& place) {
  for (size_t end = 0; end != std::string::npos;) {
    end = place.name.find('/', end + 1);
    const RootedPath prefix{place.root, place.name.substr(0, end)};
    const auto known = m_inputs.find(prefix);
    if ((known != m_inputs.end() && known->second.state == Input::missing) ||
        access(prefix.path(m_roots).c_str(), F_OK) != 0) {
      m_inputs.emplace(prefix, Input{prefix, Input::missing});
      return;
    }
  }
  m_inputs.emplace(place, Input{place, Input::not_a_file});
}

void IncludeWalk::visit(const RootedPath& place, std::shared_ptr<const Directives> directives) {
  // The compiler's own headers mention these only in macros that nobody expands.
  if (role_of(place) != Root::toolchain && !directives->untrackable.empty()) {
    untrackable = place.name + " uses " + directives->untrackable;
  }
  if (!directives->assembler_input.empty()) {
    assembler_input = place.name + " uses " + directives->assembler_input;
  }
  uses_own_path |= directives->uses_own_path;
  if (directives->has_computed_include) {
    m_computing_includers.insert(place);
  }
  for (const Directive& directive : directives->includes) {
    search(directive, place);
  }
  m_scanned.emplace_back(place, std::move(directives));
}

void IncludeWalk::visit_pending() {
  while (!m_pending.empty()) {
    const RootedPath place = std::move(m_pending.back());
    m_pending.pop_back();
    visit(place, directives_of(place.path(m_roots), m_inputs.at(place).digest));
  }
}

}  // namespace opkiln::daemon
