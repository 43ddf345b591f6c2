// What the headers from outside a package, such as torch's, declare to one of its files.
#pragma once

#include <mutex>
#include <unordered_set>

#include "daemon/recipes/merge/declarations.hpp"
#include "daemon/recipes/merge/name_uses.hpp"

namespace opkiln::daemon {

// The text that one #include of the package brought in, in one pass of the preprocessor. Names are
// kept as their hashes.
struct HeaderText {
  struct Declared {
    Hash text;
    Hash space;  // Its namespace.
    std::string last_namespace;
    bool is_nested;  // Within two namespaces or more.
    Declaration::Kind kind;
    bool is_specialization;
    Words names;
    std::vector<Hash> required_types;  // The qualified names that its parameters may hold.
  };

  HeaderText(std::string_view text, size_t pass);

  std::vector<Declared> declarations;
  std::unordered_set<Hash> texts;
  std::unordered_set<Hash> words;
  std::unordered_set<Hash> names;
  std::unordered_set<Hash> qualified_names;
  std::unordered_set<Hash> classes;  // Those that it defines, qualified.
  std::unordered_set<Hash> spaces;
  NamespaceLinks links;
};

// Most files of a package start alike, so each text is read once. For many threads.
class HeaderTexts {
 public:
  std::shared_ptr<const HeaderText> read(std::string_view text, size_t pass);

 private:
  std::mutex m_mutex;
  std::map<Hash, std::shared_ptr<const HeaderText>> m_known;
};

class OutsideHeaders {
 public:
  std::vector<std::shared_ptr<const HeaderText>> texts;

  bool mention(std::string_view word) const { return have(&HeaderText::words, hash_of(word)); }
  bool declare(std::string_view name) const { return have(&HeaderText::names, hash_of(name)); }
  bool declare(const Words& namespaces, std::string_view name) const;
  bool define_class(std::string_view global_name) const;
  bool have_namespace(const std::string& outermost) const;

  // What the others declare, and these do not or not alike.
  std::optional<std::string> name_lacking_from(const OutsideHeaders& others) const;

  // A name whose meaning could change for code with these uses, if it saw `more` as well.
  std::optional<std::string> name_changed_by(const HeaderText& more, const NameUses& uses) const;

  NamespaceLinks links() const;

  // Of the declarations, in whatever order.
  Hash digest() const;

 private:
  bool have(std::unordered_set<Hash> HeaderText::* set, Hash item) const;
};

}  // namespace opkiln::daemon
