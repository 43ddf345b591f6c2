#include "daemon/recipes/merge/linking.hpp"

#include <cxxabi.h>

#include "base/elf.hpp"
#include "client/protocol/limits.hpp"

namespace opkiln::daemon {
namespace {

using Positions = std::vector<size_t>;  // Among the inputs.

std::string readable(const std::string& symbol) {
  const std::unique_ptr<char, void (*)(void*)> text(
      symbol.starts_with("_Z") ? abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr)
                               : nullptr,
      std::free);
  return text ? text.get() : symbol;
}

// A global symbol, as one object has it.
struct SymbolEntry {
  const Positions* object;
  std::string name;
  bool is_defined = false;
  bool is_weak = false;
  bool is_function = false;

  bool has_suffix() const { return contains(name, k_name_suffix); }
};

// The files of an object that a symbol can be of, and what they mean by it.
struct SymbolOwners {
  Positions files;
  Hash meaning = 0;  // 0 if it has no name of theirs.
  Words renamed;     // Its names that have a suffix, without it.
};

class LinkCheck {
 public:
  explicit LinkCheck(const std::vector<LinkInput>& inputs) : m_inputs(inputs) {
    for (size_t position = 0; position < inputs.size(); ++position) {
      m_objects[inputs[position].path].push_back(position);
    }
  }

  Faults run() {
    for (const bool of_merged : {true, false}) {
      for (const auto& [path, object] : m_objects) {
        if ((m_inputs[object[0]].merged != nullptr) == of_merged) {
          add_symbols(client::read_output(path), object);
        }
      }
    }
    for (const auto& [original, entries] : m_symbols) {
      for (const SymbolEntry& entry : entries) {
        if (m_inputs[entry.object->front()].merged != nullptr) {
          entry.has_suffix() ? check_suffix(entry, original) : check_order(entry, original);
        }
      }
    }
    return m_faults;
  }

 private:
  void add_symbols(std::string_view bytes, const Positions& object) {
    const MergedSource* merged = m_inputs[object[0]].merged;
    read_symbols(bytes, [&](const Elf64_Sym& symbol, const std::string& name) {
      const int binding = ELF64_ST_BIND(symbol.st_info);
      if (binding != STB_LOCAL && (merged != nullptr || m_symbols.contains(name))) {
        const bool is_renamed = merged != nullptr && contains(name, k_name_suffix);
        const bool is_defined = symbol.st_shndx != SHN_UNDEF;
        m_symbols[is_renamed ? merged->original_symbol(name) : name].push_back(
            {&object, name, is_defined, is_defined && binding != STB_GLOBAL,
             ELF64_ST_TYPE(symbol.st_info) == STT_FUNC});
      }
    });
    if (!bytes.starts_with("!<")) {
      return;
    }
    // An archive may need any symbol that it names.
    for (auto& [original, entries] : m_symbols) {
      if (std::ranges::any_of(entries, &SymbolEntry::has_suffix) && contains(bytes, original)) {
        entries.push_back({&object, original});
      }
    }
  }

  // Those of a symbol's words that are names of that file, without their suffixes.
  static Words own_names(const LinkInput& input, Tokens words) {
    Words names;
    for (size_t at = 0; input.source != nullptr && at < words.size(); ++at) {
      const std::string word(words[at].text);
      const bool is_renamed = input.merged != nullptr && contains(word, k_name_suffix);
      const std::string name = is_renamed ? input.merged->original_symbol(word) : word;
      const auto own = input.source->names.find(name);
      if (own == input.source->names.end() ||
          (input.merged != nullptr && input.merged->spelling(*input.source, name) != word)) {
        continue;
      }
      const bool is_qualified = at > 0 && words[at - 1].text == "::";
      const auto is_its_place = [&](const std::string& space) {
        return space.empty() ? !is_qualified : is_qualified && has_token(words.first(at), space);
      };
      if (is_renamed || std::ranges::any_of(own->second.last_namespaces, is_its_place)) {
        names.push_back(name);
      }
    }
    return names;
  }

  SymbolOwners owners_of(const SymbolEntry& entry) const {
    std::string text = readable(entry.name);
    std::ranges::replace(text, '#', ' ');  // It numbers lambdas.
    const std::vector<Token> words = tokenize(text);
    SymbolOwners owners;
    size_t most = 0;
    for (const size_t position : *entry.object) {
      const LinkInput& input = m_inputs[position];
      const Words names = own_names(input, words);
      if (names.size() > most) {
        most = names.size();
        owners = {};
        for (const std::string& name : names) {
          owners.meaning = combined(owners.meaning, input.source->names.at(name).identity);
          append(owners.renamed, has_token(words, name) ? Words{} : Words{name});
        }
      }
      append(owners.files, names.size() == most ? Positions{position} : Positions{});
    }
    return owners;
  }

  void check_suffix(const SymbolEntry& entry, const std::string& original) {
    const SymbolOwners owners = owners_of(entry);
    const auto is_at_odds = [&](const SymbolEntry& other) {
      return &other != &entry && (!other.is_defined || owners.meaning == 0 ||
                                  owners_of(other).meaning != owners.meaning);
    };
    if (entry.is_defined && entry.is_function &&
        std::ranges::none_of(m_symbols.at(original), is_at_odds)) {
      return;
    }
    // It keeps its name if the files that mean something else go instead.
    const Positions others = filtered(*entry.object, [&](size_t position) {
      const NameUses& uses = m_inputs[position].source->uses;
      return std::ranges::count(owners.files, position) == 0 &&
             std::ranges::any_of(owners.renamed, [&](auto& name) { return uses.has(name); });
    });
    blame(!others.empty() && others.size() < owners.files.size() ? others : owners.files,
          fmt::format("the link knows {}, which has another meaning among the other files",
                      readable(original)));
  }

  // It would now come before a definition that it used to follow.
  void check_order(const SymbolEntry& entry, const std::string& original) {
    const std::vector<SymbolEntry> overtaken =
        filtered(m_symbols.at(original), [&](const SymbolEntry& other) {
          return entry.is_weak && other.is_weak && entry.object->front() < other.object->front() &&
                 other.object->front() < entry.object->back();
        });
    const SymbolOwners ours = overtaken.empty() ? SymbolOwners{} : owners_of(entry);
    if (ours.meaning == 0) {
      return;
    }
    for (const SymbolEntry& other : overtaken) {
      const SymbolOwners theirs = owners_of(other);
      const Positions later = filtered(ours.files, [&](size_t it) { return it > theirs.files[0]; });
      // A file that has not been read most likely has it from the header of the earlier ones.
      if (ours.meaning != theirs.meaning && (theirs.meaning != 0 || later == ours.files)) {
        blame(later, fmt::format("an earlier file of the link may define {} otherwise",
                                 readable(original)));
      }
    }
  }

  void blame(const Positions& files, const std::string& why) {
    for (const size_t position : files) {
      m_faults.try_emplace(m_inputs[position].source, why);
    }
  }

  const std::vector<LinkInput>& m_inputs;
  std::map<std::string, Positions> m_objects;                 // By path.
  std::map<std::string, std::vector<SymbolEntry>> m_symbols;  // Those of merged objects.
  Faults m_faults;
};

}  // namespace

Faults faults_of_link(const std::vector<LinkInput>& inputs) { return LinkCheck(inputs).run(); }

}  // namespace opkiln::daemon
