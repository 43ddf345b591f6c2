// Finds out whether device code can write a global that has no name at namespace scope: a
// function's static variable, or an instance of a variable template.
#pragma once

#include <clang/AST/ASTConsumer.h>
#include <clang/AST/DeclBase.h>
#include <clang/Basic/SourceManager.h>
#include <clang/Lex/Token.h>

#include <set>
#include <vector>

namespace opkiln::daemon {

// The scan skips most function bodies, so their statics are known only by their tokens.
class UnnamedVariableFinder : public clang::ASTConsumer {
 public:
  explicit UnnamedVariableFinder(const clang::SourceManager& sources) : m_sources(sources) {}

  // Takes every token that the parser sees.
  void watch(const clang::Token& token);

  bool shouldSkipFunctionBody(clang::Decl* function) override;

  bool has_found_any(const clang::ASTContext& ast);

 private:
  // The tokens from a `static` to the end of its first declarator's name.
  struct Declaration {
    std::vector<clang::SourceLocation> names;
    int depth = 0;  // Of parentheses and template arguments.
    bool is_const = false;
    bool is_exempt = false;  // No write to it outlasts a block.
  };

  bool has_writable_in(const clang::DeclContext& scope);

  const clang::SourceManager& m_sources;
  bool m_after_device_function = false;
  bool m_in_declaration = false;
  std::vector<Declaration> m_statics;
  std::set<clang::SourceLocation> m_parsed_names;
};

}  // namespace opkiln::daemon
