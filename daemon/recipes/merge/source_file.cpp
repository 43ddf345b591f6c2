#include "daemon/recipes/merge/source_file.hpp"

#include "daemon/recipes/merge/identities.hpp"

namespace opkiln::daemon {
namespace {

// The others, such as `pack`, would hold for the files that follow.
void require_harmless_pragmas(Tokens tokens) {
  for (size_t at = 0; at + 1 < tokens.size(); ++at) {
    if (tokens[at].kind != Token::pragma_start) {
      continue;
    }
    const std::string_view first = tokens[at + 1].text;
    const std::string_view name = (first == "GCC" || first == "clang") && at + 2 < tokens.size()
                                      ? tokens[at + 2].text
                                      : first;
    if (!name.starts_with("nv_diag") && !name.starts_with("diag") &&
        !is_one_of(name,
                   " unroll nounroll ivdep loop omp once message warning region endregion "
                   "nv_exec_check_disable hd_warning_disable ")) {
      fail<Unmergeable>("it has #pragma {}", name);
    }
  }
}

// `Timer timer(start);` reads like a prototype.
bool may_construct_variable(const Declaration& function, const OutsideHeaders& headers) {
  if (function.has_body || function.is_template || function.is_specialization ||
      function.parameters.empty() || function.head.empty() || function.head.back().text == "void") {
    return false;
  }
  const auto is_expression = [&](const Parameter& parameter) {
    const Tokens type = parameter.type;
    return type.empty() || type[0].kind != Token::word ||
           !(parameter.is_named || is_type_keyword(type.back().text) ||
             is_one_of(type.back().text, " * & && > ") ||
             (type.back().text.ends_with("_t") && headers.declare(type.back().text)) ||
             (type.size() > 2 && type.back().text == "]" && type[1].text != "["));
  };
  return std::ranges::any_of(split_parameters(function.parameters), is_expression);
}

// As an operator for float2 is, by a template that comes before it.
bool is_found_by_arguments(const Declaration& function, const OutsideHeaders& headers) {
  const auto is_global_class = [&](const Token& token) {
    return token.kind != Token::word ? token.text != "::"
                                     : token.text == "const" || headers.define_class(token.text);
  };
  return function.kind == Declaration::function && function.names[0] == "operator" &&
         function.scope->opening.empty() &&
         std::ranges::all_of(split_parameters(function.parameters), [&](const Parameter& each) {
           return std::ranges::all_of(each.type, is_global_class);
         });
}

bool is_integer_alias(std::string_view word) {
  return word == "std" || word == "size_t" ||
         ((word.starts_with("int") || word.starts_with("uint")) && word.ends_with("_t"));
}

void note_local_externs(Tokens body, std::map<std::string_view, Hash>& externs) {
  for (size_t start = 1; start < body.size(); ++start) {
    if (body[start].text == "extern") {
      const Tokens rest = body.subspan(start);
      const auto end =
          std::ranges::find_if(rest, [](auto& it) { return is_one_of(it.text, " [ ; "); });
      if (end != rest.end() && end[-1].kind == Token::word) {
        externs.try_emplace(end[-1].text, hash_of(Tokens(rest.begin(), end)));
      } else {
        fail<Unmergeable>("it declares a function within a function");
      }
    }
  }
}

}  // namespace

SourceFile::SourceFile(std::string source, std::vector<Pass> preprocessed)
    : path(std::move(source)), passes(std::move(preprocessed)) {
  for (size_t pass = 0; pass < passes.size(); ++pass) {
    OutsideHeaders seen;
    NameUses uses_so_far;
    for (const Pass::Part& part : passes[pass].parts) {
      read_part(part, pass, seen, uses_so_far);
    }
    append(headers.texts, seen.texts);
  }
  // Lookups then end early.
  std::ranges::sort(headers.texts, std::greater(), [](auto& text) { return text->texts.size(); });
  m_header_links = headers.links();
  identify_names(*this);
}

// In a merged file, all outside headers come first.
void SourceFile::read_part(const Pass::Part& part, size_t pass, OutsideHeaders& seen,
                           NameUses& uses_so_far) {
  const Tokens tokens = m_tokens.emplace_back(tokenize(part.own_text, &files));
  require_harmless_pragmas(tokens);
  uses.add(tokens);
  uses_so_far.add(tokens);
  headers.texts.swap(seen.texts);
  for (Declaration& declaration : split_declarations(tokens, m_inline_namespaces)) {
    require_mergeable(declaration);
    declarations.push_back({std::move(declaration), pass});
  }
  headers.texts.swap(seen.texts);
  if (!part.included) {
    return;
  }
  const auto earlier = std::ranges::find(declarations, pass, &OwnDeclaration::pass);
  if (const auto name = earlier == declarations.end()
                            ? std::nullopt
                            : seen.name_changed_by(*part.included, uses_so_far)) {
    fail<Unmergeable>("{} may change {} for the code before it", part.include, *name);
  }
  for (auto own = earlier; own != declarations.end(); ++own) {
    const Words& spaces = own->scope->namespaces;
    const bool is_visible = spaces.empty() || part.included->spaces.contains(hash_of(spaces[0]));
    if (is_visible && !is_found_by_arguments(*own, seen) &&
        (own->kind == Declaration::function || own->is_specialization) &&
        part.included->words.contains(hash_of(own->names[0])) &&
        (own->names[0] == "operator" || seen.declare(own->names[0]) ||
         part.included->names.contains(hash_of(own->names[0])))) {
      fail<Unmergeable>("{} may use its {}", part.include, own->names[0]);
    }
  }
  seen.texts.push_back(part.included);
}

// Initialisers run in the order of the link, which a merged object does not keep.
void SourceFile::require_mergeable(const Declaration& declaration) {
  const Tokens tokens = declaration.tokens;
  const auto refuse = [&](std::string_view why) {
    fail<Unmergeable>("what {}:{} declares {}", name_of(files.at(tokens[0].file)), tokens[0].line,
                      why);
  };
  if (declaration.kind == Declaration::unknown) {
    refuse("cannot be told");
  }
  for (size_t at = 3; at < tokens.size(); ++at) {
    const bool is_attribute =
        tokens[at - 3].text == "__attribute__" || tokens[at - 2].text == "gnu";
    if (is_attribute &&
        is_one_of(trimmed(tokens[at].text, "_"),
                  " constructor destructor init_priority weak alias ifunc section ")) {
      refuse("depends on the link");
    }
  }
  note_local_externs(tokens.subspan(declaration.head.size()), local_externs);
  const auto is_plain = [&](const Token& token) {
    return token.kind != Token::word || is_type_keyword(token.text) ||
           is_integer_alias(token.text) ||
           is_one_of(token.text, " static extern inline sizeof true false nullptr static_cast ") ||
           m_constants.contains(token.text) ||
           std::ranges::count(declaration.names, token.text) > 0;
  };
  const bool is_variable = declaration.kind == Declaration::variable;
  const bool is_constant = declaration.is("constexpr") || declaration.is("concept");
  const bool has_no_initializer =
      is_constant || declaration.is("constinit") || is_device_variable(declaration) ||
      (declaration.is("extern") && !declaration.has_body) || std::ranges::all_of(tokens, is_plain);
  if (is_variable ? !has_no_initializer
                  : declaration.kind == Declaration::function &&
                        may_construct_variable(declaration, headers)) {
    refuse("may have a static initialiser");
  }
  if (is_variable && (is_constant || (is_immutable(declaration) && declaration.has_body))) {
    m_constants.insert(declaration.names.begin(), declaration.names.end());
  }
}

bool SourceFile::may_refer_to(std::string_view name, const OwnName& declared) const {
  // By its arguments, a call finds functions only where the file knows some type.
  return std::ranges::any_of(declared.last_namespaces, [&](const std::string& space) {
    return uses.looks_in(name, space, m_header_links) ||
           (declared.is_callable && uses.calls(name) && uses.has(space));
  });
}

std::optional<std::string> SourceFile::name_changed_by(const OutsideHeaders& more) const {
  for (const auto& text : more.texts) {
    if (!m_changed_by.contains(text) && std::ranges::count(headers.texts, text) == 0) {
      m_changed_by[text] = headers.name_changed_by(*text, uses);
    }
    if (m_changed_by[text]) {
      return m_changed_by[text];
    }
  }
  return std::nullopt;
}

}  // namespace opkiln::daemon
