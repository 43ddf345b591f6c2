// One preprocessed .cu file, with what each of its names stands for. Two files mean the same by a
// name if its identity is the same in both.
#pragma once

#include "daemon/recipes/merge/passes.hpp"

namespace opkiln::daemon {

using WordSet = std::set<std::string_view>;

struct OwnDeclaration : Declaration {
  size_t pass = 0;
  WordSet words;
  Hash identity = 0;           // Covers its text and all that it refers to.
  Hash defined_signature = 0;  // If it defines a template or device function with a prototype.
  // It acts on code that does not name it, as an operator or a using-directive does.
  bool is_context = false;
  bool precedes_context = false;
  WordSet declared_later;  // Those of its words that get a further declaration after it.
};

struct OwnName {
  Hash identity = 0;       // Covers all of its declarations and all that they refer to.
  bool is_pinned = false;  // Other files or outside headers may know it, so it cannot be renamed.
  std::set<std::string> last_namespaces;  // Of its declarations. Empty for the global one.
  bool is_callable = false;
};

// Its tokens point into its own passes, so it stays where it was made.
struct SourceFile {
  // `source` is a real path. Throws Unmergeable.
  SourceFile(std::string source, std::vector<Pass> preprocessed);
  SourceFile(const SourceFile&) = delete;
  SourceFile& operator=(const SourceFile&) = delete;

  // Whether its code could find another file's declaration of that name.
  bool may_refer_to(std::string_view name, const OwnName& declared) const;

  // A name of its code that could get another meaning from those headers.
  std::optional<std::string> name_changed_by(const OutsideHeaders& more) const;

  std::string path;
  std::vector<Pass> passes;
  Words files;  // As Token::file numbers them, and as the preprocessor spells them.
  OutsideHeaders headers;
  std::vector<OwnDeclaration> declarations;  // Pass by pass.
  std::map<std::string_view, OwnName> names;
  NameUses uses;
  Hash context = 0;
  std::set<Hash> identities;                       // Of its declarations.
  std::set<Hash> defined_signatures;               // Likewise.
  std::map<std::string_view, Hash> local_externs;  // Such as dynamic shared memory, with its type.

 private:
  void read_part(const Pass::Part& part, size_t pass, OutsideHeaders& seen, NameUses& uses_so_far);
  void require_mergeable(const Declaration& declaration);

  std::vector<std::vector<Token>> m_tokens;
  WordSet m_constants;
  std::set<std::string> m_inline_namespaces;
  NamespaceLinks m_header_links;
  mutable std::map<std::shared_ptr<const HeaderText>, std::optional<std::string>> m_changed_by;
};

}  // namespace opkiln::daemon
