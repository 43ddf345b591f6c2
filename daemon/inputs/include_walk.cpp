#include "daemon/inputs/include_walk.hpp"

#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "client/error.hpp"
#include "client/text.hpp"
#include "daemon/files.hpp"

namespace opkiln::daemon {
namespace {

Place beside(const Place& includer, const std::string& name) {
  const size_t slash = includer.name.rfind('/');
  return {includer.root, includer.name.substr(0, slash + 1) + name};
}

}  // namespace

IncludeWalk::IncludeWalk(Roots roots, const std::vector<std::string>& files_read)
    : m_roots(std::move(roots)), m_read(std::in_place) {
  for (const std::string& path : files_read) {
    if (const auto stamp = file_stamp(path)) {
      m_read->emplace(stamp->device, stamp->inode);
    } else {
      m_untrackable = path + " went away while it was compiled";
    }
  }
}

void IncludeWalk::walk(const std::vector<Source>& sources) {
  for (const Source& source : sources) {
    visit(source.place, source.text);
  }
  for (size_t index = 0; index < m_roots.size(); ++index) {
    if (const Place forced{static_cast<std::uint16_t>(index), m_roots[index].forced};
        !forced.name.empty()) {
      note(forced, file_stamp(forced.path(m_roots)));
    }
  }
  visit_pending();
}

// The name that such a file was asked for by is lost. It is what follows one of the folders that
// could have been searched, so each of those is tried from each place that could have asked.
void IncludeWalk::walk_unreached(const std::vector<std::string>& paths) {
  for (const std::string& path : paths) {
    const auto stamp = file_stamp(path);
    const auto is_reached = [&] { return m_reached.contains({stamp->device, stamp->inode}); };
    if (!stamp || is_reached()) {
      continue;
    }
    std::set<std::string> names;
    const auto try_folder = [&](const std::string& folder) {
      if (path.starts_with(folder)) {
        names.insert(path.substr(folder.size()));
      }
    };
    std::ranges::for_each(m_roots, [&](const Root& root) { try_folder(root.prefix()); });
    std::ranges::for_each(m_computing_includers,
                          [&](const Place& file) { try_folder(beside(file, "").path(m_roots)); });
    for (const std::string& name : names) {
      search({.name = name}, {});
      for (const Place& includer : m_computing_includers) {
        search({.name = name, .quoted = true}, includer);
      }
    }
    if (!is_reached()) {
      note_both_ways(path, *stamp);
    }
    visit_pending();
  }
}

// Nothing tells whether the compiler was given this very path or found it beside a source. In the
// second case another checkout would read its own copy, so both must be as they are now.
void IncludeWalk::note_both_ways(const std::string& path, const FileStamp& stamp) {
  note({.name = path}, stamp);
  for (size_t index = 0; index < m_roots.size(); ++index) {
    if (const Root& root = m_roots[index];
        root.role == Root::source && path.starts_with(root.prefix())) {
      note({static_cast<std::uint16_t>(index), path.substr(root.prefix().size())}, stamp);
    }
  }
}

std::vector<Input> IncludeWalk::inputs() const {
  std::vector<Input> inputs;
  for (const auto& [place, input] : m_inputs) {
    inputs.push_back(input);
  }
  return inputs;
}

bool IncludeWalk::was_read(const FileStamp& stamp) const {
  return !m_read || m_read->contains({stamp.device, stamp.inode});
}

// Compilers search -idirafter last, and move a -I folder that is also a system folder to the
// latter's position. A file found in either may yet be shadowed from further down our list.
bool IncludeWalk::ends_search(const Place& place) const {
  if (place.root == Place::k_absolute) {
    return true;
  }
  const Root& root = m_roots[place.root];
  const auto repeats_it = [&](const Root& later) { return later.path == root.path; };
  return root.role == Root::source ||
         (root.role != Root::after &&
          std::none_of(m_roots.begin() + place.root + 1, m_roots.end(), repeats_it));
}

std::vector<Place> IncludeWalk::candidates(const Directive& directive,
                                           const Place& includer) const {
  if (directive.name.starts_with('/')) {
    return {{.name = directive.name}};
  }
  std::vector<Place> places;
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

void IncludeWalk::search(const Directive& directive, const Place& includer) {
  const std::string origin =
      directive.quoted ? fmt::format("{} {}", includer.root, beside(includer, "").name) : "";
  if (!m_searched
           .insert(
               fmt::format("{}{}{}\n{}", directive.next, directive.test, origin, directive.name))
           .second) {
    return;
  }
  std::vector<std::pair<Place, std::optional<FileStamp>>> tried;
  bool matters = directive.test || !m_read;
  for (Place& place : candidates(directive, includer)) {
    const auto stamp = file_stamp(place.path(m_roots));
    const bool found = stamp && (directive.test || was_read(*stamp));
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

void IncludeWalk::note(const Place& place, const std::optional<FileStamp>& stamp) {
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
  const auto digest = file_digest(path);
  m_inputs.emplace(place, Input{place, Input::file, digest.value_or(cache::Digest{})});
  // Headers that include each other through ".." would otherwise grow ever longer names.
  std::error_code gone;
  const auto folder = std::filesystem::canonical(client::parent_of(path), gone);
  if (digest && was_read(*stamp) &&
      m_visited.emplace(place.root, folder / client::name_of(path)).second) {
    m_pending.push_back(place);
  }
}

// One missing folder stands for all the names under it, which keeps hits quick.
void IncludeWalk::note_gap(const Place& place) {
  for (size_t end = 0; end != std::string::npos;) {
    end = place.name.find('/', end + 1);
    const Place prefix{place.root, place.name.substr(0, end)};
    const auto known = m_inputs.find(prefix);
    if ((known != m_inputs.end() && known->second.state == Input::missing) ||
        access(prefix.path(m_roots).c_str(), F_OK) != 0) {
      m_inputs.emplace(prefix, Input{prefix, Input::missing});
      return;
    }
  }
  m_inputs.emplace(place, Input{place, Input::not_a_file});
}

void IncludeWalk::visit(const Place& place, std::string_view text) {
  const Directives directives = scan_directives(text);
  const Root::Role role =
      place.root == Place::k_absolute ? Root::include : m_roots[place.root].role;
  // Libraries mention these in macros that nobody expands: the compiler's own any of them, and
  // others all but the time.
  const bool is_time = directives.untrackable.ends_with("__");
  if (!directives.untrackable.empty() && role != Root::toolchain &&
      (role != Root::system || is_time)) {
    m_untrackable = place.name + " uses " + directives.untrackable;
  }
  if (directives.has_computed_include) {
    m_computing_includers.push_back(place);
  }
  for (const Directive& directive : directives.includes) {
    search(directive, place);
  }
}

void IncludeWalk::visit_pending() {
  while (!m_pending.empty()) {
    const Place place = std::move(m_pending.back());
    m_pending.pop_back();
    visit(place, read_source(place.path(m_roots)));
  }
}

}  // namespace opkiln::daemon
