// How a file's own code spells each name, which tells in what namespaces the compiler looks for it.
// A namespace goes by its last name here, and the global one by none.
#pragma once

#include <set>

#include "daemon/recipes/merge/tokens.hpp"

namespace opkiln::daemon {

// From a namespace or an alias, to a namespace whose names can be found through it.
using NamespaceLinks = std::set<std::pair<std::string, std::string>>;

constexpr const char* k_any_namespace = "*";

class NameUses {
 public:
  void add(Tokens tokens);

  // Otherwise than as an object's member.
  bool has(std::string_view name) const { return m_starts.contains(name); }

  // Without a qualifier, so that its arguments' namespaces are searched too.
  bool calls(std::string_view name) const { return m_called.contains(name); }

  // Whether a search for the name could come to that namespace. `links` are those of the headers.
  bool looks_in(std::string_view name, std::string_view space, const NamespaceLinks& links) const;

 private:
  std::map<std::string_view, std::set<std::string_view>> m_starts;  // Each name's qualifiers.
  std::set<std::string_view> m_called;
  std::set<std::string_view> m_entered;  // Namespaces that the code is in.
  std::set<std::string_view> m_used;     // Those that its using-directives name.
  NamespaceLinks m_aliases;
};

}  // namespace opkiln::daemon
