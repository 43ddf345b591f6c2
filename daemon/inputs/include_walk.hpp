// Retraces a compiler's include search. Compilers report the files that they read, but not the
// places that they tried first, nor what __has_include asked for.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "daemon/file_digests.hpp"
#include "daemon/inputs/directives.hpp"
#include "daemon/inputs/inputs.hpp"

namespace opkiln::daemon {

// A text that the compiler is given as if it stood at `place`.
struct Source {
  Place place;
  std::string text;
};

class IncludeWalk {
 public:
  // Follows every include that resolves, whichever way the conditionals go.
  explicit IncludeWalk(Roots roots) : m_roots(std::move(roots)) {}

  // Follows only includes of the files that a compiler read.
  IncludeWalk(Roots roots, const std::vector<std::string>& files_read);

  void walk(const std::vector<Source>& sources);

  // Adds files that no include names, such as those of -include or of a computed include.
  void walk_unreached(const std::vector<std::string>& paths);

  const Roots& roots() const { return m_roots; }
  std::vector<Input> inputs() const;
  // The stamp of each file among the inputs, by path, from before it was read.
  const std::map<std::string, FileStamp>& stamps() const { return m_stamps; }
  // Why no key can cover the user's files, such as "util.h uses __TIME__"; else empty.
  const std::string& untrackable() const { return m_untrackable; }

 private:
  using FileId = std::pair<std::uint64_t, std::uint64_t>;

  bool was_read(const FileStamp& stamp) const;
  bool ends_search(const Place& place) const;
  std::vector<Place> candidates(const Directive& directive, const Place& includer) const;
  void search(const Directive& directive, const Place& includer);
  void note(const Place& place, const std::optional<FileStamp>& stamp);
  void note_both_ways(const std::string& path, const FileStamp& stamp);
  void note_gap(const Place& place);
  void visit(const Place& place, std::string_view text);
  void visit_pending();

  Roots m_roots;
  std::optional<std::set<FileId>> m_read;
  std::map<Place, Input> m_inputs;
  std::map<std::string, FileStamp> m_stamps;
  std::set<FileId> m_reached;
  std::set<std::pair<std::uint16_t, std::string>> m_visited;
  std::set<std::string> m_searched;
  std::vector<Place> m_pending;
  std::vector<Place> m_computing_includers;
  std::string m_untrackable;
};

}  // namespace opkiln::daemon
