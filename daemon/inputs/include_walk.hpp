// Retraces a compiler's include search. Compilers report the files that they read, but not the
// places that they tried first, nor what __has_include asked for.
#pragma once

#include <memory>
#include <set>

#include "base/file_stamps.hpp"
#include "daemon/inputs/directives.hpp"
#include "daemon/inputs/inputs.hpp"

namespace opkiln::daemon {

class IncludeWalk {
 public:
  // Follows every include that resolves, whichever way the conditionals go.
  explicit IncludeWalk(Roots roots) : m_roots(std::move(roots)) {}

  // Follows only includes of the files that a compiler read.
  IncludeWalk(Roots roots, const Words& files_read);

  // `defines` are the -D flags. `unnamed` are files that no include may name, such as those of a
  // computed one.
  void walk(const std::vector<Source>& sources, const Words& defines, const Words& unnamed = {});

  // Adds what a compiler says that __has_include asked, which leaves nothing untraced.
  void add_tests(const std::vector<Directive>& tests);

  std::vector<Input> inputs() const;
  // The stamp of each file among the inputs, by path, from before it was read.
  const std::map<std::string, FileStamp>& stamps() const { return m_stamps; }

  // Why no key can cover the user's files, such as "util.h uses __TIME__"; else empty.
  std::string untrackable;
  // Likewise, unless the assembler says what it read.
  std::string assembler_input;
  // The files that ask for a header whose name only a preprocessor can work out.
  std::set<RootedPath> untraced;
  // Whether any file does, as Directives has it.
  bool uses_own_path = false;

 private:
  using FileId = std::pair<std::uint64_t, std::uint64_t>;

  Root::Role role_of(const RootedPath& place) const;
  bool was_read(const std::string& path, const FileStamp& stamp) const;
  bool ends_search(const RootedPath& place) const;
  std::vector<RootedPath> candidates(const Directive& directive, const RootedPath& includer) const;
  void search(const Directive& directive, const RootedPath& includer);
  void reach(const std::string& path);
  void note(const RootedPath& place, const std::optional<FileStamp>& stamp);
  void note_precompiled(const std::vector<RootedPath>& places, const char* ending);
  void note_gap(const RootedPath& place);
  void visit(const RootedPath& place, std::shared_ptr<const Directives> directives);
  void visit_pending();
  bool trace_header_tests();

  Roots m_roots;
  std::optional<std::set<FileId>> m_read;
  std::multimap<std::pair<std::int64_t, std::int64_t>, std::string> m_read_by_size_and_time;
  std::map<RootedPath, Input> m_inputs;
  std::map<std::string, FileStamp> m_stamps;
  std::set<FileId> m_reached;
  std::set<std::tuple<std::uint16_t, FileStamp, std::string>> m_visited;
  std::set<std::string> m_searched;
  std::vector<RootedPath> m_pending;
  std::vector<std::pair<RootedPath, std::shared_ptr<const Directives>>> m_scanned;
  std::set<RootedPath> m_computing_includers;
  // The macros that test for a header, each with whether its argument hides which.
  std::set<std::pair<std::string, bool>> m_testers{{"__has_include", false},
                                                   {"__has_include_next", false}};
};

}  // namespace opkiln::daemon
