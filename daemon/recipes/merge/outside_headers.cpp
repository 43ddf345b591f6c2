#include "daemon/recipes/merge/outside_headers.hpp"

namespace opkiln::daemon {
namespace {

Hash hash_of_namespace(const Words& namespaces) { return hash_of(join(namespaces, "::")); }

// Adds each place where the name that ends `type` may be found from within `namespaces`.
void add_meanings(Tokens type, Words namespaces, std::vector<Hash>& meanings) {
  Words qualifiers;
  for (size_t at = type.size() - 1; at >= 2 && type[at - 1].text == "::"; at -= 2) {
    qualifiers.emplace(qualifiers.begin(), type[at - 2].text);
  }
  for (;; namespaces.pop_back()) {
    meanings.push_back(
        combined(hash_of_namespace(namespaces + qualifiers), hash_of(type.back().text)));
    if (namespaces.empty()) {
      return;
    }
  }
}

std::vector<Hash> required_types(const Declaration& declaration) {
  std::vector<Hash> meanings;
  for (const auto& [type, is_named, has_default] : split_parameters(declaration.parameters)) {
    const bool may_be_any = has_default || has_token(type, "typename") || has_token(type, "*");
    for (size_t at = 0; !may_be_any && at < type.size(); ++at) {
      if (type[at].kind == Token::word && !is_type_keyword(type[at].text)) {
        add_meanings(type.first(at + 1), declaration.scope->namespaces, meanings);
      }
    }
  }
  return meanings;
}

bool is_plain_function(const Declaration& each) {
  return each.kind == Declaration::function && !each.is_template && !each.is_specialization &&
         !each.parameters.empty();
}

// It is the same for a prototype and the definition.
Hash hash_of_signature(const Declaration& function) {
  Hash hash = hash_of(Tokens(&function.tokens[function.head.size()], function.parameters.data()));
  for (const Parameter& parameter : split_parameters(function.parameters)) {
    hash = combined(hash, hash_of(parameter.type));
  }
  return hash;
}

// Code that compiles without one has no use for it.
bool is_literal_operator(const Declaration& each) {
  return each.kind == Declaration::function && each.names[0] == "operator" &&
         each.tokens[each.head.size() + 1].kind == Token::literal;
}

}  // namespace

HeaderText::HeaderText(std::string_view text, size_t pass) {
  const std::vector<Token> tokens = tokenize(text);
  for (const Token& token : tokens) {
    if (token.kind == Token::word) {
      words.insert(hash_of(token.text));
    }
  }
  const Scope* scope = nullptr;
  Hash space = 0;
  std::set<std::string> inline_namespaces{"__cxx11"};  // An earlier header has said so.
  for (const Declaration& each : split_declarations(tokens, inline_namespaces)) {
    if (std::exchange(scope, each.scope.get()) != each.scope.get()) {
      space = hash_of_namespace(scope->namespaces);
      spaces.insert({space, scope->namespaces.empty() ? space : hash_of(scope->namespaces[0])});
    }
    const Hash whole = combined(combined(pass, space), hash_of(each.tokens));
    texts.insert(whole);
    const Hash declared =
        is_plain_function(each) ? combined(combined(pass, space), hash_of_signature(each)) : whole;
    texts.insert(declared);
    const std::string last = scope->namespaces.empty() ? "" : scope->namespaces.back();
    if (each.kind == Declaration::using_directive || each.tokens[0].text == "namespace") {
      links.emplace(each.names.empty() ? last : each.names[0], each.tokens.end()[-2].text);
    }
    // What is defined under a qualified name has been declared before.
    if (each.kind == Declaration::assertion || is_literal_operator(each) ||
        (!each.qualifier.empty() && !each.is_specialization)) {
      continue;
    }
    for (const std::string_view name : each.names) {
      names.insert(hash_of(name));
      qualified_names.insert(combined(space, hash_of(name)));
    }
    if (each.kind == Declaration::type && !each.names.empty() && each.has_body &&
        !each.is_specialization) {
      classes.insert(combined(space, hash_of(each.names[0])));
    }
    declarations.push_back({declared, space, last, scope->namespaces.size() > 1, each.kind,
                            each.is_specialization, Words(each.names.begin(), each.names.end()),
                            required_types(each)});
  }
  for (const std::string& name : inline_namespaces) {
    links.emplace(k_any_namespace, name);
  }
}

std::shared_ptr<const HeaderText> HeaderTexts::read(std::string_view text, size_t pass) {
  const Hash hash = combined(pass, hash_of(text));
  if (const std::lock_guard lock(m_mutex); m_known.contains(hash)) {
    return m_known[hash];
  }
  const auto fresh = std::make_shared<const HeaderText>(text, pass);
  const std::lock_guard lock(m_mutex);
  return m_known.try_emplace(hash, fresh).first->second;
}

bool OutsideHeaders::have(std::unordered_set<Hash> HeaderText::* set, Hash item) const {
  return std::ranges::any_of(texts, [&](auto& text) { return ((*text).*set).contains(item); });
}

bool OutsideHeaders::declare(const Words& namespaces, std::string_view name) const {
  return have(&HeaderText::qualified_names, combined(hash_of_namespace(namespaces), hash_of(name)));
}

bool OutsideHeaders::define_class(std::string_view global_name) const {
  return have(&HeaderText::classes, combined(hash_of_namespace({}), hash_of(global_name)));
}

bool OutsideHeaders::have_namespace(const std::string& outermost) const {
  return have(&HeaderText::spaces, hash_of(outermost));
}

std::optional<std::string> OutsideHeaders::name_lacking_from(const OutsideHeaders& others) const {
  const auto is_lacking = [&](Hash text) { return !have(&HeaderText::texts, text); };
  for (const auto& text : others.texts) {
    if (std::ranges::count(texts, text) == 0 && std::ranges::any_of(text->texts, is_lacking)) {
      const auto named = std::ranges::find_if(
          text->declarations, [&](auto& it) { return !it.names.empty() && is_lacking(it.text); });
      return named == text->declarations.end() ? "something" : named->names[0];
    }
  }
  return std::nullopt;
}

// The headers' own templates must mean the same whichever others are included, or files that were
// compiled apart could not be linked either. So only the code's own words matter.
std::optional<std::string> OutsideHeaders::name_changed_by(const HeaderText& more,
                                                           const NameUses& uses) const {
  const NamespaceLinks all_links = links();
  const auto is_new_class = [&](Hash name) {
    return more.classes.contains(name) && !have(&HeaderText::classes, name);
  };
  for (const HeaderText::Declared& added : more.declarations) {
    if (have(&HeaderText::texts, added.text) || !have(&HeaderText::spaces, added.space) ||
        added.kind == Declaration::instantiation ||
        std::ranges::any_of(added.required_types, is_new_class)) {
      continue;
    }
    if (added.kind == Declaration::unknown || added.kind == Declaration::using_directive) {
      return "any name";
    }
    const bool is_callable =
        added.kind == Declaration::function || added.kind == Declaration::using_declaration;
    for (const std::string& name : added.names) {
      const bool is_repeated =
          !is_callable && !added.is_specialization &&
          have(&HeaderText::qualified_names, combined(added.space, hash_of(name)));
      const bool is_found = name == "operator"
                                ? !added.is_nested || uses.has(added.last_namespace)
                                : (is_callable && uses.calls(name)) ||
                                      uses.looks_in(name, added.last_namespace, all_links);
      if (!is_repeated && is_found) {
        return name;
      }
    }
  }
  return std::nullopt;
}

NamespaceLinks OutsideHeaders::links() const {
  NamespaceLinks all;
  for (const auto& text : texts) {
    all.insert(text->links.begin(), text->links.end());
  }
  return all;
}

Hash OutsideHeaders::digest() const {
  Hash sum = 0;
  for (const auto& text : texts) {
    std::ranges::for_each(text->texts, [&](Hash each) { sum += each; });
  }
  return sum;
}

}  // namespace opkiln::daemon
