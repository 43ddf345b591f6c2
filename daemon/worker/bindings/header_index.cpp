#include "daemon/worker/bindings/header_index.hpp"

#include <clang/Lex/MacroArgs.h>
#include <llvm/Support/xxhash.h>

#include <bit>
#include <cstring>

namespace opkiln::daemon {
namespace {

// Names that share a hash only seem to be mentioned more often.
std::uint64_t mention(llvm::StringRef name, FileNumber file) {
  return llvm::xxh3_64bits(name) << 16 | file;
}

class IndexRecorder : public clang::PPCallbacks {
 public:
  IndexRecorder(clang::Preprocessor& preprocessor, HeaderIndex& index)
      : m_preprocessor(preprocessor), m_sources(preprocessor.getSourceManager()), m_index(index) {}

  void note(const clang::Token& token) {
    if (!token.isAnnotation() && token.isNot(clang::tok::raw_identifier)) {
      note(token.getIdentifierInfo());
    }
  }

  void LexedFileChanged(clang::FileID entered, LexedFileChangeReason,
                        clang::SrcMgr::CharacteristicKind, clang::FileID,
                        clang::SourceLocation) override {
    const auto file = m_sources.getFileEntryRefForID(entered);
    m_current = file && entered != m_sources.getMainFileID() ? std::optional(number_of(*file))
                                                             : std::nullopt;
  }

  void InclusionDirective(clang::SourceLocation, const clang::Token&, llvm::StringRef, bool,
                          clang::CharSourceRange, clang::OptionalFileEntryRef file, llvm::StringRef,
                          llvm::StringRef, const clang::Module*, bool,
                          clang::SrcMgr::CharacteristicKind) override {
    if (file && m_current) {
      const FileNumber included = number_of(*file);
      m_index.includes[*m_current].push_back(included);
    }
  }

  void HasInclude(clang::SourceLocation, llvm::StringRef name, bool is_angled,
                  clang::OptionalFileEntryRef, clang::SrcMgr::CharacteristicKind) override {
    m_index.header_tests.push_back({name.str(), !is_angled, true, true});
  }

  // What it drops, pastes or turns into a string reaches no parser.
  void MacroExpands(const clang::Token& name, const clang::MacroDefinition& macro,
                    clang::SourceRange, const clang::MacroArgs* arguments) override {
    note(name);
    for (const clang::Token& token : macro.getMacroInfo()->tokens()) {
      if (macro.getMacroInfo()->getParameterNum(token.getIdentifierInfo()) < 0) {
        note(token);
      }
    }
    for (unsigned each = 0; arguments && each < arguments->getNumMacroArguments(); ++each) {
      for (const auto* token = arguments->getUnexpArgument(each); token->isNot(clang::tok::eof);
           ++token) {
        note(*token);
      }
    }
  }

  void MacroDefined(const clang::Token& name, const clang::MacroDirective* directive) override {
    const clang::IdentifierInfo* identifier = name.getIdentifierInfo();
    if (!m_met.contains(identifier)) {
      m_self_defined.insert(identifier);
    } else if (directive->getPrevious()) {
      m_self_defined.erase(identifier);
    }
    note(name);
  }

  void MacroUndefined(const clang::Token& name, const clang::MacroDefinition&,
                      const clang::MacroDirective*) override {
    m_self_defined.erase(name.getIdentifierInfo());
    note(name);
  }

  void Ifdef(clang::SourceLocation, const clang::Token& name,
             const clang::MacroDefinition&) override {
    note(name);
  }
  void Ifndef(clang::SourceLocation, const clang::Token& name,
              const clang::MacroDefinition&) override {
    note(name);
  }
  void Defined(const clang::Token& name, const clang::MacroDefinition&,
               clang::SourceRange) override {
    note(name);
  }
  void If(clang::SourceLocation place, clang::SourceRange, ConditionValueKind) override {
    note_condition(place);
  }
  void Elif(clang::SourceLocation place, clang::SourceRange, ConditionValueKind value,
            clang::SourceLocation) override {
    if (value != CVK_NotEvaluated) {
      note_condition(place);
    }
  }

  void EndOfMainFile() override {
    std::vector<std::uint64_t> all;
    for (const auto& [identifier, file] : m_mentions) {
      all.push_back(mention(identifier->getName(), file));
    }
    for (const clang::IdentifierInfo* identifier : m_self_defined) {
      all.push_back(mention(identifier->getName(), HeaderIndex::k_self_defined));
    }
    std::ranges::sort(all);
    m_index.mentions.assign(reinterpret_cast<const char*>(all.data()), all.size() * sizeof(all[0]));
    m_index.predefined = m_preprocessor.getPredefines();
  }

 private:
  FileNumber number_of(clang::FileEntryRef file) {
    const auto [known, is_new] = m_numbers.try_emplace(&file.getFileEntry(), m_index.files.size());
    if (is_new) {
      m_index.files.push_back(file.getName().str());
      m_index.includes.emplace_back();
    }
    return known->second;
  }

  void note(const clang::IdentifierInfo* identifier) {
    if (identifier && m_current && m_mentions.insert({identifier, *m_current}).second) {
      m_met.insert(identifier);
    }
  }

  // No callback tells of a name that counts as 0.
  void note_condition(clang::SourceLocation place) {
    const auto [file, offset] = m_sources.getDecomposedLoc(place);
    const llvm::StringRef text = m_sources.getBufferData(file);
    clang::Lexer lexer(m_sources.getLocForStartOfFile(file), m_preprocessor.getLangOpts(),
                       text.begin(), text.begin() + offset, text.end());
    clang::Token token{};
    lexer.LexFromRawLexer(token);
    do {
      if (token.is(clang::tok::raw_identifier)) {
        note(m_preprocessor.getIdentifierInfo(token.getRawIdentifier()));
      }
      lexer.LexFromRawLexer(token);
    } while (!token.isAtStartOfLine() && token.isNot(clang::tok::eof));
  }

  clang::Preprocessor& m_preprocessor;
  const clang::SourceManager& m_sources;
  HeaderIndex& m_index;
  std::optional<FileNumber> m_current;
  llvm::DenseMap<const clang::FileEntry*, FileNumber> m_numbers;
  llvm::DenseSet<std::pair<const clang::IdentifierInfo*, FileNumber>> m_mentions;
  llvm::DenseSet<const clang::IdentifierInfo*> m_met;
  llvm::DenseSet<const clang::IdentifierInfo*> m_self_defined;
};

}  // namespace

std::vector<FileNumber> HeaderIndex::files_that_mention(llvm::StringRef name) const {
  const auto at = [&](size_t position) {
    std::uint64_t value = 0;
    std::memcpy(&value, &mentions[position * sizeof(value)], sizeof(value));
    return value;
  };
  const size_t count = mentions.size() / sizeof(std::uint64_t);
  const std::uint64_t first = mention(name, 0);
  size_t position = 0;
  for (size_t step = std::bit_floor(count); step > 0; step /= 2) {
    position += position + step <= count && at(position + step - 1) < first ? step : 0;
  }
  std::vector<FileNumber> found;
  for (; position < count && at(position) >> 16 == first >> 16; ++position) {
    found.push_back(static_cast<FileNumber>(at(position)));
  }
  return found;
}

void record_index(clang::Preprocessor& preprocessor, HeaderIndex& index) {
  auto recorder = std::make_unique<IndexRecorder>(preprocessor, index);
  preprocessor.setTokenWatcher(
      [watcher = recorder.get()](const clang::Token& token) { watcher->note(token); });
  preprocessor.addPPCallbacks(std::move(recorder));
}

}  // namespace opkiln::daemon
