#include "daemon/recipes/merge/merged_source.hpp"

namespace opkiln::daemon {
namespace {

std::string name_leaking(const SourceFile& from, const SourceFile& to) {
  for (const auto& [name, declared] : from.names) {
    const auto other = to.names.find(name);
    const bool clashes = other == to.names.end() ? to.may_refer_to(name, declared)
                                                 : other->second.identity != declared.identity &&
                                                       other->second.is_pinned;
    if (declared.is_pinned && clashes) {
      return std::string(name);
    }
  }
  return to.name_changed_by(from.headers).value_or("");
}

// What the two have in common is written with the earlier one, and so comes before all of the rest.
std::string name_seen_too_early(const SourceFile& earlier, const SourceFile& later) {
  for (const OwnDeclaration& each : later.declarations) {
    if (earlier.identities.contains(each.identity)) {
      continue;
    }
    if (each.precedes_context) {
      return "an operator or a using-directive";
    }
    for (const std::string_view name : each.declared_later) {
      const auto other = earlier.names.find(name);
      if (other != earlier.names.end() && other->second.identity == later.names.at(name).identity) {
        return std::string(name);
      }
    }
  }
  return "";
}

// Prototypes keep such a name from being renamed, and separate objects may each have their own.
std::string name_defined_twice(const SourceFile& earlier, const SourceFile& later) {
  for (const OwnDeclaration& each : later.declarations) {
    if (earlier.defined_signatures.contains(each.defined_signature) &&
        !earlier.identities.contains(each.identity)) {
      return std::string(each.names[0]);
    }
  }
  return "";
}

// Keeps each token on its line, for messages and debug information.
class TokenWriter {
 public:
  TokenWriter(Words files, const std::map<std::string_view, std::string>& renames)
      : m_files(std::move(files)), m_renames(renames) {}

  std::string text;

  void write(const Declaration& declaration) {
    enter(declaration.scope);
    for (const Tokens tokens : {declaration.pragmas, declaration.tokens}) {
      std::ranges::for_each(tokens, [&](const Token& token) { write(token); });
    }
    text += ' ';
  }

  void enter(const std::shared_ptr<const Scope>& scope) {
    if (scope->opening != m_scope->opening) {
      text += fmt::format("{} {}", m_scope->closing, scope->opening);
      m_scope = scope;
    }
  }

 private:
  void write(const Token& token) {
    if (token.kind == Token::pragma_start || m_file != token.file || token.line < m_line ||
        token.line > m_line + 8) {
      text += fmt::format("\n# {} \"{}\"\n", token.line, m_files.at(token.file));
    } else {
      text.append(token.line - m_line, '\n');
    }
    const auto renamed = m_renames.find(token.text);
    text += token.is_attached || token.kind == Token::pragma_start ? "" : " ";
    text += renamed == m_renames.end() ? token.text : renamed->second;
    m_file = token.file;
    m_line = token.line + std::ranges::count(token.text, '\n');
  }

  Words m_files;
  const std::map<std::string_view, std::string>& m_renames;
  std::shared_ptr<const Scope> m_scope = std::make_shared<Scope>();
  int m_file = -1;
  std::uint32_t m_line = 0;
};

std::string includes_of(const SourceFiles& files, size_t pass) {
  Words lines;
  for (const SourceFile* file : files) {
    for (const Pass::Part& part : file->passes.at(pass).parts) {
      if (!part.include.empty() && std::ranges::count(lines, part.include) == 0) {
        lines.push_back(part.include);
      }
    }
  }
  return join(lines, "\n") + "\n";
}

}  // namespace

std::string conflict_between(const SourceFile& earlier, const SourceFile& later) {
  if (earlier.context != later.context) {
    return "their operators, using-directives or additions to outside namespaces differ";
  }
  std::string name = name_leaking(earlier, later);
  name = name.empty() ? name_leaking(later, earlier) : name;
  name = name.empty() ? name_seen_too_early(earlier, later) : name;
  name = name.empty() ? name_defined_twice(earlier, later) : name;
  for (const auto& [variable, type] : earlier.local_externs) {
    const auto other = later.local_externs.find(variable);
    name = other != later.local_externs.end() && other->second != type ? variable : name;
  }
  return name.empty() ? "" : fmt::format("{} could get another meaning", name);
}

MergedSource::MergedSource(SourceFiles merged,
                           const std::function<std::string(const std::string&)>& spell)
    : files(std::move(merged)), m_own_texts(files.at(0)->passes.size()) {
  choose_names();
  // A macro of the package's may change these, and `changed_files` is not asked on a hit.
  for (const SourceFile* file : files) {
    text += fmt::format("// {} had the headers {:x}\n", spell(file->path), file->headers.digest());
  }
  for (size_t pass = 0; pass < m_own_texts.size(); ++pass) {
    std::set<Hash> written;
    for (size_t index = 0; index < files.size(); ++index) {
      Words spelled;
      std::ranges::transform(files[index]->files, std::back_inserter(spelled), spell);
      TokenWriter writer(spelled, m_renames[index]);
      for (const OwnDeclaration& each : files[index]->declarations) {
        if (each.pass == pass && written.insert(each.identity).second) {
          writer.write(each);
        }
      }
      writer.enter(std::make_shared<Scope>());
      m_own_texts[pass].push_back(writer.text + "\n");
    }
    const std::string& arch = files[0]->passes[pass].arch;
    text += fmt::format("#{} {}\n{}{}", pass == 0 ? "if" : "elif",
                        arch.empty() ? "!defined(__CUDA_ARCH__)"
                                     : "defined(__CUDA_ARCH__) && __CUDA_ARCH__ == " + arch,
                        includes_of(files, pass), join(m_own_texts[pass], ""));
  }
  text += "#else\n#error nvcc has a pass that opkiln did not foresee\n#endif\n";
}

// Of a name's meanings, a pinned one keeps it, or else the first unless a further file uses it.
void MergedSource::choose_names() {
  std::map<std::string_view, std::vector<size_t>> declarers;
  for (size_t index = 0; index < files.size(); ++index) {
    for (const auto& [name, declared] : files[index]->names) {
      declarers[name].push_back(index);
    }
  }
  m_renames.resize(files.size());
  for (const auto& [name, indices] : declarers) {
    const auto meaning = [&](size_t index) -> const OwnName& {
      return files[index]->names.at(name);
    };
    const auto pinned =
        std::ranges::find_if(indices, [&](size_t it) { return meaning(it).is_pinned; });
    const Hash first = meaning(pinned == indices.end() ? indices[0] : *pinned).identity;
    const auto means_something_else = [&](const SourceFile* file) {
      return !file->names.contains(name) && std::ranges::any_of(indices, [&](size_t it) {
        return file->may_refer_to(name, meaning(it));
      });
    };
    std::vector<Hash> meanings;
    if (pinned == indices.end() && std::ranges::any_of(files, means_something_else)) {
      meanings.push_back(0);
    }
    meanings.push_back(first);
    for (const size_t index : indices) {
      const size_t number = std::ranges::find(meanings, meaning(index).identity) - meanings.begin();
      if (number == meanings.size()) {
        meanings.push_back(meaning(index).identity);
      }
      if (number > 0) {
        m_renames[index][name] = fmt::format("{}{}{}", name, k_name_suffix, number);
        m_original_names[m_renames[index][name]] = name;
      }
    }
  }
}

Faults MergedSource::changed_files(const std::vector<Pass>& passes) const {
  if (passes.size() != m_own_texts.size()) {
    fail<Unmergeable>("nvcc has other passes for it among the other files");
  }
  OutsideHeaders headers;
  Faults changed;
  for (size_t pass = 0; pass < passes.size(); ++pass) {
    for (const Pass::Part& part : passes[pass].parts) {
      append(headers.texts, part.included ? std::vector{part.included} : decltype(headers.texts)());
    }
    // A word of one file may be a macro of another's headers.
    const std::vector<Token> found = tokenize(passes[pass].parts.back().own_text);
    Tokens rest = found;
    for (size_t index = 0; index < files.size(); ++index) {
      const std::vector<Token> expected = tokenize(m_own_texts[pass][index]);
      const size_t size = index + 1 == files.size() ? rest.size() : expected.size();
      if (size > rest.size() || hash_of(expected) != hash_of(rest.first(size))) {
        const auto word = std::ranges::mismatch(expected, rest, {}, &Token::text, &Token::text).in1;
        changed.try_emplace(files[index],
                            fmt::format("the outside headers of another file make a macro of {}",
                                        word == expected.end() ? "a word" : word->text));
        break;
      }
      rest = rest.subspan(size);
    }
  }
  std::ranges::sort(headers.texts, std::greater(), [](auto& it) { return it->texts.size(); });
  for (const SourceFile* file : files) {
    if (const std::optional<std::string> name = file->name_changed_by(headers)) {
      changed.try_emplace(
          file, fmt::format("the outside headers of the other files could change {}", *name));
    } else if (const std::optional<std::string> lost = headers.name_lacking_from(file->headers)) {
      changed.try_emplace(
          file, fmt::format("its outside headers declare {} otherwise among the others", *lost));
    }
  }
  return changed;
}

std::string MergedSource::spelling(const SourceFile& file, const std::string& name) const {
  const Renames& renames = m_renames.at(std::ranges::find(files, &file) - files.begin());
  return renames.contains(name) ? renames.at(name) : name;
}

std::string MergedSource::original_symbol(std::string symbol) const {
  for (const auto& [renamed, name] : m_original_names) {
    replace_all(symbol, fmt::format("{}{}", renamed.size(), renamed),
                fmt::format("{}{}", name.size(), name));
    symbol = symbol == renamed ? name : symbol;
  }
  return symbol;
}

}  // namespace opkiln::daemon
