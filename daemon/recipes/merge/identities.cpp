#include "daemon/recipes/merge/identities.hpp"

#include <ranges>

namespace opkiln::daemon {
namespace {

WordSet words_in(Tokens tokens) {
  WordSet words;
  for (const Token& token : tokens) {
    if (token.kind == Token::word) {
      words.insert(token.text);
    }
  }
  return words;
}

bool is_inline(const Declaration& declaration) {
  return std::ranges::any_of(declaration.head, [](const Token& token) {
    return is_one_of(token.text, " inline __inline __inline__ constexpr consteval ");
  });
}

bool is_internal(const Declaration& declaration) {
  return declaration.is("static") || declaration.scope->is_unnamed;
}

bool is_only_for_device(const Declaration& function) {
  return function.is("global") || (function.is("device") && !function.is("host"));
}

bool has_static_local(const Declaration& function) {
  const Tokens body = function.tokens.subspan(function.head.size());
  return std::ranges::adjacent_find(body, [](const Token& first, const Token& second) {
           return (first.text == "static" || first.text == "thread_local") &&
                  second.text != "constexpr";
         }) != body.end();
}

// In a class's functions too. Only -rdc would make one variable of it for all files.
bool may_have_device_state(const Declaration& declaration) {
  const Tokens tokens = declaration.tokens;
  int depth = 0;  // Within a function's body.
  for (size_t at = 1; at < tokens.size(); ++at) {
    if (tokens[at].text == "{") {
      depth += depth > 0 || is_one_of(tokens[at - 1].text, " ) const noexcept override ") ? 1 : 0;
    } else if (tokens[at].text == "}") {
      depth = std::max(depth - 1, 0);
    } else if (tokens[at].text == "static" && depth > 0) {
      const Tokens rest = tokens.subspan(at);
      const Tokens head(rest.begin(), std::ranges::find_if(rest, [](const Token& token) {
                          return is_one_of(token.text, " ; = { [ ");
                        }));
      if (!has_token(head, "constexpr") && !has_token(head, "shared") &&
          (!has_token(head, "const") || has_token(head, "*"))) {
        return has_token(tokens, "device");
      }
    }
  }
  return false;
}

// Each file that has this declaration has a thing of its own, and could tell.
bool is_one_for_each_file(const Declaration& declaration) {
  if (declaration.kind == Declaration::function) {
    return has_static_local(declaration)
               ? is_internal(declaration) || is_only_for_device(declaration) ||
                     may_have_device_state(declaration)
               : is_internal(declaration) && declaration.is("global");
  }
  if (declaration.kind == Declaration::variable) {
    return !is_immutable(declaration) &&
           (is_internal(declaration) || is_device_variable(declaration));
  }
  return declaration.kind == Declaration::type &&
         (declaration.scope->is_unnamed || may_have_device_state(declaration));
}

class NameAnalysis {
 public:
  explicit NameAnalysis(SourceFile& file) : m_file(file) {
    for (const OwnDeclaration& each : file.declarations) {
      m_namespaces.insert(each.scope->namespaces.begin(), each.scope->namespaces.end());
      if (each.kind == Declaration::instantiation ||
          (each.kind == Declaration::function && !each.has_body && !is_inline(each))) {
        m_prototypes.insert(each.names[0]);
      }
      if (each.kind == Declaration::function && is_internal(each)) {
        m_static_functions.insert(each.names[0]);
      }
      if (each.qualifier.empty() && !each.is_specialization &&
          each.kind != Declaration::instantiation) {
        m_primaries.insert(each.names.begin(), each.names.end());
      }
    }
  }

  void run() {
    std::vector<Hash> own_parts;
    for (OwnDeclaration& each : m_file.declarations) {
      own_parts.push_back(add(each));
    }
    for (auto& [name, node] : m_nodes) {
      std::erase_if(node.refers_to, [&](auto word) { return !m_nodes.contains(word); });
    }
    pin_known_names();
    for (const auto& [name, node] : m_nodes) {
      m_file.names[name] = {identity_of(name), m_pinned.contains(name), node.last_namespaces,
                            node.is_callable};
    }
    for (size_t index = 0; index < own_parts.size(); ++index) {
      finish(index, own_parts[index]);
    }
    note_what_precedes_context();
  }

 private:
  struct Node {
    Hash text = 0;
    std::set<Hash> entries;
    std::vector<size_t> positions;  // Of the declarations that added one.
    WordSet refers_to;
    bool is_function = false;
    bool is_callable = false;
    bool is_only_kernels = true;
    size_t default_arguments = 0;
    std::set<std::string> last_namespaces;
  };

  // Whether the linker makes one thing of it, which other files may know by a prototype.
  bool is_linked(const OwnDeclaration& each) const {
    if (is_internal(each) || inherits_static(each) || is_inline(each) || each.is_specialization) {
      return false;
    }
    if (each.kind == Declaration::variable) {
      return !each.is_template && !is_device_variable(each) &&
             (each.is("extern") || !each.qualifier.empty() || !is_immutable(each));
    }
    return each.kind == Declaration::function &&
           (each.is_template || is_only_for_device(each) ? m_prototypes.contains(each.names[0])
                                                         : true);
  }

  // Only its prototype says `static`.
  bool inherits_static(const Declaration& each) const {
    return each.kind == Declaration::function && !is_internal(each) &&
           m_static_functions.contains(each.names[0]);
  }

  // All that a prototype has in common with the definition.
  static Hash signature_of(const Declaration& each, WordSet& words) {
    Hash signature = each.is_template ? hash_of(each.head) : Hash{each.is("\"C\"")};
    words = words_in(each.head);
    for (const Parameter& parameter : split_parameters(each.parameters)) {
      signature = combined(signature, hash_of(parameter.type));
      words.merge(words_in(parameter.type));
    }
    return signature;
  }

  bool is_about_outside_names(const OwnDeclaration& each) const {
    const Words& spaces = each.scope->namespaces;
    const bool is_member = !each.qualifier.empty();
    return (!spaces.empty() && m_file.headers.have_namespace(spaces[0])) ||
           (is_member
                ? !m_primaries.contains(each.qualifier) && !m_namespaces.contains(each.qualifier)
                : each.is_specialization && !m_primaries.contains(each.names[0]));
  }

  // The names whose meaning it is part of. A member that is defined outside is part of its class.
  std::vector<std::string_view> names_shaped_by(const OwnDeclaration& each) const {
    const bool repeats_outside_class =
        each.kind == Declaration::type && !each.has_body && !each.is_specialization &&
        m_file.headers.declare(each.scope->namespaces, each.names[0]);
    if (each.kind == Declaration::instantiation || repeats_outside_class) {
      return {};
    }
    if (each.qualifier.empty() || m_namespaces.contains(each.qualifier)) {
      return each.names;
    }
    return is_linked(each) ? std::vector<std::string_view>() : std::vector{each.qualifier};
  }

  // Returns the part of its identity that depends on no other declaration.
  Hash add(OwnDeclaration& each) {
    const size_t position = &each - m_file.declarations.data();
    const Hash place = combined(each.pass, hash_of(each.scope->opening));
    const Hash whole =
        combined(combined(place, hash_of(each.tokens)),
                 is_one_for_each_file(each) || inherits_static(each) ? hash_of(m_file.path) : 0);
    each.words = words_in(each.tokens);
    const std::vector<std::string_view> names = names_shaped_by(each);
    each.is_context = each.kind == Declaration::using_directive ||
                      (!names.empty() && (names[0] == "operator" || is_about_outside_names(each)));
    WordSet known_by = each.words;
    const Hash entry = is_linked(each) ? combined(place, signature_of(each, known_by)) : whole;
    if (is_linked(each) || each.kind == Declaration::instantiation) {
      m_exposed.insert(known_by.begin(), known_by.end());
      m_pinned.insert(each.qualifier);
    }
    if (is_linked(each) && each.has_body && (each.is_template || is_only_for_device(each))) {
      each.defined_signature =
          combined(combined(entry, hash_of(each.qualifier)), hash_of(each.names[0]));
      m_file.defined_signatures.insert(each.defined_signature);
    }
    for (const std::string_view name : names) {
      Node& node = m_nodes[name];
      if (node.entries.insert(entry).second) {
        node.text = combined(node.text, entry);
        node.positions.push_back(position);
        node.refers_to.insert(known_by.begin(), known_by.end());
      }
      node.is_function |= each.kind == Declaration::function;
      node.is_only_kernels &= each.is("global");
      node.default_arguments += std::ranges::count(each.parameters, "=", &Token::text);
      node.last_namespaces.insert(each.scope->namespaces.empty() ? ""
                                                                 : each.scope->namespaces.back());
      node.is_callable |=
          each.kind == Declaration::function || each.kind == Declaration::using_declaration;
      if (must_keep_name(each)) {
        m_pinned.insert(name);
      }
    }
    return whole;
  }

  bool must_keep_name(const OwnDeclaration& each) const {
    const bool has_single_state = !is_one_for_each_file(each) &&
                                  (each.kind == Declaration::function
                                       ? has_static_local(each)
                                       : each.kind == Declaration::variable && !is_immutable(each));
    const bool knows_own_name =
        each.kind == Declaration::function &&
        (each.words.contains("__func__") || each.words.contains("__FUNCTION__"));
    return is_linked(each) || each.is_context || each.kind == Declaration::using_declaration ||
           each.scope->has_c_linkage || each.is("\"C\"") || has_single_state || knows_own_name;
  }

  void pin_known_names() {
    // The symbol of a function holds the names of its parameters' types.
    for (std::vector<std::string_view> pending(m_exposed.begin(), m_exposed.end());
         !pending.empty();) {
      const auto node = m_nodes.find(pending.back());
      m_pinned.insert(pending.back());
      pending.pop_back();
      if (node != m_nodes.end() && !node->second.is_function) {
        std::ranges::copy_if(node->second.refers_to, std::back_inserter(pending),
                             [&](auto word) { return m_exposed.insert(word).second; });
      }
    }
    WordSet selected;  // As a member, or from a namespace.
    for (const OwnDeclaration& each : m_file.declarations) {
      for (size_t at = 1; at < each.tokens.size(); ++at) {
        if (is_one_of(each.tokens[at - 1].text, " . -> :: ")) {
          selected.insert(each.tokens[at].text);
        }
      }
    }
    // A header's template may call a function by name, but not a kernel.
    for (const auto& [name, node] : m_nodes) {
      const bool is_own_kernel = node.is_only_kernels && !selected.contains(name);
      if (is_own_kernel ? m_file.headers.declare(name) : m_file.headers.mention(name)) {
        m_pinned.insert(name);
      }
    }
  }

  Hash identity_of(std::string_view name) const {
    WordSet reached{name};
    Hash sum = 0;
    for (std::vector<std::string_view> pending{name}; !pending.empty();) {
      const Node& node = m_nodes.at(pending.back());
      // Among overloads, a default argument can change which one is called.
      const bool is_overloaded = node.entries.size() > m_file.passes.size();
      sum += combined(combined(hash_of(pending.back()), node.text),
                      is_overloaded ? node.default_arguments : 0);
      pending.pop_back();
      std::ranges::copy_if(node.refers_to, std::back_inserter(pending),
                           [&](auto word) { return reached.insert(word).second; });
    }
    return sum;
  }

  void finish(size_t position, Hash own_part) {
    OwnDeclaration& each = m_file.declarations[position];
    const auto is_later = [&](size_t other) {
      return other > position && m_file.declarations[other].pass == each.pass;
    };
    each.identity = own_part;
    for (const std::string_view word : each.words) {
      if (const auto node = m_nodes.find(word); node != m_nodes.end()) {
        const auto later = std::ranges::count_if(node->second.positions, is_later);
        each.identity = combined(combined(each.identity, m_file.names[word].identity), later);
        if (later > 0) {
          each.declared_later.insert(word);
        }
      }
    }
    m_file.context = each.is_context ? combined(m_file.context, each.identity) : m_file.context;
  }

  void note_what_precedes_context() {
    std::map<size_t, size_t> still_to_come;  // By pass.
    for (OwnDeclaration& each : std::views::reverse(m_file.declarations)) {
      each.precedes_context = still_to_come[each.pass] > 0;
      each.identity = combined(each.identity, still_to_come[each.pass]);
      still_to_come[each.pass] += each.is_context ? 1 : 0;
      m_file.identities.insert(each.identity);
    }
  }

  SourceFile& m_file;
  std::map<std::string_view, Node> m_nodes;
  WordSet m_namespaces;
  WordSet m_prototypes;
  WordSet m_static_functions;
  WordSet m_primaries;
  WordSet m_exposed;  // In a signature that other files may know.
  WordSet m_pinned;
};

}  // namespace

void identify_names(SourceFile& file) { NameAnalysis(file).run(); }

bool is_device_variable(const Declaration& variable) {
  return variable.is("device") || variable.is("constant") || variable.is("shared") ||
         variable.is("managed");
}

// The host can write to a device variable however it is declared.
bool is_immutable(const Declaration& variable) {
  const bool is_pointer = has_token(variable.head, "*") || variable.names.size() > 1;
  const bool is_const = is_pointer
                            ? variable.names.size() == 1 && variable.head.back().text == "const"
                            : variable.is("const");
  return variable.is("constexpr") || variable.is("concept") ||
         (is_const && !variable.is("constant"));
}

}  // namespace opkiln::daemon
