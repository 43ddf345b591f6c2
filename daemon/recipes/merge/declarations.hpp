// Splits preprocessed C++ into its declarations at namespace scope, and reads what each declares.
// It knows no types, so what it cannot tell from the tokens alone is of the kind `unknown`.
#pragma once

#include <memory>
#include <set>

#include "daemon/recipes/merge/tokens.hpp"

namespace opkiln::daemon {

struct Scope {
  std::string opening;  // As "namespace a { extern \"C\" { ".
  std::string closing;
  Words namespaces;  // Without those that are inline or have no name.
  bool is_unnamed = false;
  bool has_c_linkage = false;
};

struct Declaration {
  enum Kind {
    unknown,
    assertion,
    type,
    alias,              // Of a type or a namespace.
    using_declaration,  // using std::max;
    using_directive,    // using namespace at;
    function,
    variable,
    instantiation,  // An explicit one.
  };

  Kind kind = unknown;
  std::shared_ptr<const Scope> scope;
  Tokens pragmas;  // Those just before it.
  Tokens tokens;
  std::vector<std::string_view> names;  // Every operator's is "operator".
  std::string_view qualifier;           // The A of `void A::f() {}`.
  Tokens head;                          // Of a function or variable: what precedes the name.
  Tokens parameters;  // A function's, or the arguments of a specialisation. Without the brackets.
  bool is_template = false;
  bool is_specialization = false;
  bool has_body = false;  // Or an initialiser.

  // Whether the head has that specifier, or CUDA's attribute of that name.
  bool is(std::string_view specifier) const;
};

// Throws Unmergeable if the tokens end within a declaration or a namespace. It adds to
// `inline_namespaces`, which may be opened again without that word.
std::vector<Declaration> split_declarations(Tokens tokens,
                                            std::set<std::string>& inline_namespaces);

struct Parameter {
  Tokens type;
  bool is_named = false;
  bool has_default = false;
};

std::vector<Parameter> split_parameters(Tokens parameters);

// Such as "int", "unsigned" or "const".
bool is_type_keyword(std::string_view word);

}  // namespace opkiln::daemon
