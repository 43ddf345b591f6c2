#include "daemon/recipes/merge/name_uses.hpp"

namespace opkiln::daemon {

void NameUses::add(Tokens tokens) {
  const auto text = [&](size_t at) { return at < tokens.size() ? tokens[at].text : ""; };
  for (size_t at = 0; at < tokens.size(); ++at) {
    if (tokens[at].kind != Token::word || is_one_of(text(at - 1), " . -> ")) {
      continue;
    }
    std::set<std::string_view>& starts = m_starts[text(at)];
    if (text(at - 1) == "::") {
      // `return ::f()` has no qualifier.
      const bool is_qualified =
          tokens[at - 1].is_attached &&
          (text(at - 2) == ">" || (at > 1 && tokens[at - 2].kind == Token::word)) &&
          !is_one_of(text(at - 2), " return else case throw using const new ");
      starts.insert({text(at - 2), is_qualified ? text(at - 2) : ""});
    } else {
      starts.insert("");
      if (is_one_of(text(at + 1), " ( < ) ")) {
        m_called.insert(text(at));
      }
    }
    if (text(at) == "namespace") {
      const bool is_alias = text(at + 2) == "=";
      for (size_t next = at + 1; next < tokens.size() && !is_one_of(text(next), " { ; "); ++next) {
        if (is_alias && text(next + 1) == ";") {
          m_aliases.emplace(text(at + 1), text(next));
        } else if (!is_alias && (text(at - 1) != "using" || text(next + 1) == ";")) {
          (text(at - 1) == "using" ? m_used : m_entered).emplace(text(next));
        }
      }
    }
  }
}

bool NameUses::looks_in(std::string_view name, std::string_view space,
                        const NamespaceLinks& links) const {
  const auto starts = m_starts.find(name);
  if (starts == m_starts.end()) {
    return false;
  }
  std::set<std::string_view> reached = starts->second;
  const auto is_own = [&](std::string_view start) {
    return start.empty() || m_entered.contains(start);
  };
  if (std::ranges::any_of(reached, is_own)) {
    reached.insert(m_used.begin(), m_used.end());
  }
  if (reached.contains("")) {
    reached.insert(m_entered.begin(), m_entered.end());
  }
  reached.insert(k_any_namespace);
  for (size_t size = 0; std::exchange(size, reached.size()) != reached.size();) {
    for (const NamespaceLinks* each : {&links, &m_aliases}) {
      for (const auto& [from, to] : *each) {
        if (reached.contains(from)) {
          reached.insert(to);
        }
      }
    }
  }
  return reached.contains(space);
}

}  // namespace opkiln::daemon
