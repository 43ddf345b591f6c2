#include "daemon/worker/bindings/preprocessing.hpp"

#include <fmt/format.h>

namespace opkiln::daemon {
namespace {

constexpr std::string_view k_define = "#define ";

// Their answers are the compiler's own.
constexpr std::array k_feature_tests{"__has_builtin",     "__has_attribute", "__has_cpp_attribute",
                                     "__has_c_attribute", "__has_feature",   "__has_extension"};
// These change no code.
constexpr std::array k_idle_pragmas{"once",
                                    "GCC diagnostic",
                                    "clang diagnostic",
                                    "message",
                                    "GCC system_header",
                                    "GCC warning",
                                    "nv_",
                                    "hd_warning",
                                    "diag_",
                                    "unroll",
                                    "GCC unroll",
                                    "region",
                                    "endregion",
                                    "warning"};
// These mean the same to both compilers, but act on the headers that follow.
constexpr std::array k_lasting_pragmas{"pack", "GCC visibility", "push_macro", "pop_macro"};

std::map<std::string, std::string> definitions_by_name(const Words& lines) {
  std::map<std::string, std::string> definitions;
  for (const std::string& line : lines) {
    if (line.starts_with(k_define) && !contains(line, "__has_include")) {
      const size_t start = k_define.size();
      definitions[line.substr(start, line.find_first_of(" (", start) - start)] =
          trimmed_end(line, " ");
    }
  }
  return definitions;
}

class PreprocessingWatcher : public clang::PPCallbacks {
 public:
  PreprocessingWatcher(clang::Preprocessor& preprocessor, const HeaderIndex& index,
                       SourceScope& scope, std::vector<Directive>& header_tests)
      : m_preprocessor(preprocessor),
        m_sources(preprocessor.getSourceManager()),
        m_index(index),
        m_scope(scope),
        m_header_tests(header_tests) {}

  // The user's files see g++'s predefined macros, and all others Clang's.
  void LexedFileChanged(clang::FileID entered, LexedFileChangeReason,
                        clang::SrcMgr::CharacteristicKind, clang::FileID,
                        clang::SourceLocation) override {
    const auto file = m_sources.getFileEntryRefForID(entered);
    m_reads_gcc_macros = file && file->getName() == k_gcc_macros_file;
    m_is_in_users = m_scope.is_users(entered);
    const bool wants_gccs = m_is_in_users || m_reads_gcc_macros;
    if (std::exchange(m_has_gccs, wants_gccs) != wants_gccs) {
      swap_macros(m_sources.getLocForStartOfFile(m_sources.getMainFileID()));
    }
  }

  void InclusionDirective(clang::SourceLocation place, const clang::Token&, llvm::StringRef name,
                          bool, clang::CharSourceRange, clang::OptionalFileEntryRef file,
                          llvm::StringRef, llvm::StringRef, const clang::Module*, bool,
                          clang::SrcMgr::CharacteristicKind) override {
    if (!file || name == k_gcc_macros_file || name == k_defines_file) {
      return;
    }
    for (const FileNumber added : m_scope.include(*file)) {
      if (const auto changed = m_changed_files.find(added); changed != m_changed_files.end()) {
        m_scope.refuse(place, fmt::format("the macro {} may change {}", changed->second,
                                          m_index.files[added]));
      } else if (m_has_lasting_pragma) {
        m_scope.refuse(place, "a pragma before it may change this header");
      }
    }
  }

  void HasInclude(clang::SourceLocation place, llvm::StringRef name, bool is_angled,
                  clang::OptionalFileEntryRef, clang::SrcMgr::CharacteristicKind) override {
    m_header_tests.push_back({name.str(), !is_angled, true, true});
    if (m_is_in_users && (name == "omp.h" || name == "quadmath.h" || name.ends_with("intrin.h"))) {
      m_scope.refuse(place, "it asks for one of the compiler's own headers");
    }
  }

  void MacroDefined(const clang::Token& name, const clang::MacroDirective* directive) override {
    const clang::MacroDirective* earlier = directive->getPrevious();
    const bool is_same =
        earlier && earlier->isDefined() &&
        earlier->getMacroInfo()->isIdenticalTo(*directive->getMacroInfo(), m_preprocessor, true);
    note_change(name, is_same);
  }

  void MacroUndefined(const clang::Token& name, const clang::MacroDefinition& macro,
                      const clang::MacroDirective*) override {
    if (m_reads_gcc_macros) {
      m_swapped.try_emplace(name.getIdentifierInfo(), macro.getMacroInfo());
    } else {
      note_change(name, false);
    }
  }

  void MacroExpands(const clang::Token& name, const clang::MacroDefinition&, clang::SourceRange,
                    const clang::MacroArgs*) override {
    note_use(name);
    if (!m_is_in_users) {
      return;
    }
    const llvm::StringRef text = name.getIdentifierInfo()->getName();
    const bool is_own_counter = text == "__COUNTER__" &&
                                m_scope.is_spelled_by_user(name.getLocation()) &&
                                !m_index.files_that_mention(text).empty();
    if (is_own_counter || llvm::is_contained(k_feature_tests, text)) {
      m_scope.refuse(name.getLocation(), fmt::format("{} may have another value", text.str()));
    }
  }

  void Ifdef(clang::SourceLocation, const clang::Token& name,
             const clang::MacroDefinition&) override {
    note_use(name);
  }
  void Ifndef(clang::SourceLocation, const clang::Token& name,
              const clang::MacroDefinition&) override {
    note_use(name);
  }
  void Defined(const clang::Token& name, const clang::MacroDefinition&,
               clang::SourceRange) override {
    note_use(name);
  }

  void PragmaDirective(clang::SourceLocation place, clang::PragmaIntroducerKind kind) override {
    // By now the pragma's own lexer is on top, just after the word "pragma" or at the string.
    const auto* lexer = static_cast<const clang::Lexer*>(m_preprocessor.getCurrentLexer());
    if (!lexer || kind == clang::PIK___pragma || m_reads_gcc_macros) {
      return;
    }
    const llvm::StringRef rest(lexer->getBufferLocation(),
                               lexer->getBuffer().end() - lexer->getBufferLocation());
    const std::string text = join(split(rest.split('\n').first.str(), " \t"), " ");
    const auto is_among = [&](const auto& starts) {
      return llvm::any_of(starts, [&](const char* start) { return text.starts_with(start); });
    };
    m_has_lasting_pragma |= m_is_in_users && is_among(k_lasting_pragmas);
    if (m_is_in_users ? !is_among(k_idle_pragmas) && !is_among(k_lasting_pragmas)
                      : text.starts_with("omp")) {
      m_scope.refuse(place, "it has #pragma " + text);
    }
  }

 private:
  void swap_macros(clang::SourceLocation place) {
    for (auto& [name, other] : m_swapped) {
      clang::MacroInfo* next = std::exchange(other, m_preprocessor.getMacroInfo(name));
      if (next) {
        m_preprocessor.appendDefMacroDirective(name, next, place);
      } else if (other) {
        m_preprocessor.appendMacroDirective(name, new (m_preprocessor.getPreprocessorAllocator())
                                                      clang::UndefMacroDirective(place));
      }
    }
  }

  // The precompiled files were read without it, so none that has its name may be included later.
  void note_change(const clang::Token& name, bool is_same) {
    if (!m_is_in_users) {
      return;
    }
    const llvm::StringRef text = name.getIdentifierInfo()->getName();
    if (m_swapped.contains(name.getIdentifierInfo()) && !text.starts_with("__has_")) {
      m_scope.refuse(name.getLocation(), "it changes the compiler's macro " + text.str());
    }
    const std::vector<FileNumber> files = m_index.files_that_mention(text);
    if (!is_same || !llvm::is_contained(files, HeaderIndex::k_self_defined)) {
      for (const FileNumber file : files) {
        m_changed_files.try_emplace(file, text.str());
      }
    }
  }

  void note_use(const clang::Token& name) {
    const clang::IdentifierInfo* identifier = name.getIdentifierInfo();
    if (!m_is_in_users) {
      if (identifier->getName() == "_OPENMP" && m_swapped.contains(identifier)) {
        m_scope.refuse(name.getLocation(), "it asks for OpenMP");
      }
      return;
    }
    const clang::MacroDirective* latest = m_preprocessor.getLocalMacroDirectiveHistory(identifier);
    const clang::MacroDirective* seen = latest;
    while (seen && !m_scope.is_visible(seen->getLocation())) {
      seen = seen->getPrevious();
    }
    const auto value_of = [](const clang::MacroDirective* directive) {
      return directive && directive->isDefined() ? directive->getMacroInfo() : nullptr;
    };
    const clang::MacroInfo* got = value_of(latest);
    const clang::MacroInfo* due = value_of(seen);
    if (got != due && !(got && due && got->isIdenticalTo(*due, m_preprocessor, true))) {
      m_scope.refuse(name.getLocation(),
                     fmt::format("the macro {} is from a header that it does not include",
                                 identifier->getName().str()));
    }
  }

  clang::Preprocessor& m_preprocessor;
  const clang::SourceManager& m_sources;
  const HeaderIndex& m_index;
  SourceScope& m_scope;
  std::vector<Directive>& m_header_tests;
  // What each macro is to the compiler whose turn it is not.
  llvm::DenseMap<clang::IdentifierInfo*, clang::MacroInfo*> m_swapped;
  std::map<FileNumber, std::string> m_changed_files;
  bool m_reads_gcc_macros = false;
  bool m_is_in_users = false;
  bool m_has_gccs = false;
  bool m_has_lasting_pragma = false;
};

}  // namespace

std::string gcc_macros_text(const BindingsJob& job, const HeaderIndex& index) {
  auto of_gcc = definitions_by_name(job.gcc_macros);
  auto of_clang = definitions_by_name(split(index.predefined, "\n"));
  Words built_in{"__has_warning", "__is_identifier", "__has_declspec_attribute"};
  if (std::atoi(rest_of_line(of_gcc["__GNUC__"], "__GNUC__ ").c_str()) < 14) {
    append(built_in, {"__has_feature", "__has_extension"});
  }
  for (const std::string& name : built_in) {
    of_clang[name] = name;
  }
  for (const auto& [name, definition] : of_clang) {
    of_gcc.try_emplace(name);
  }
  std::string text = "#pragma GCC system_header\n";
  for (const auto& [name, definition] : of_gcc) {
    text += definition == of_clang[name] ? "" : fmt::format("#undef {}\n{}\n", name, definition);
  }
  return text;
}

std::string defines_text(const BindingsJob& job) {
  std::string text;
  for (const std::string& flag : job.defines) {
    const size_t equals = std::min(flag.find('='), flag.size());
    const std::string name = flag.substr(2, equals - 2);
    // The second line break ends a value that has a backslash at its end.
    text += flag.starts_with("-U")
                ? fmt::format("#undef {}\n", name)
                : fmt::format("#define {} {}\n\n", name,
                              equals < flag.size() ? flag.substr(equals + 1) : "1");
  }
  return text;
}

void watch_preprocessing(clang::Preprocessor& preprocessor, const HeaderIndex& index,
                         SourceScope& scope, std::vector<Directive>& header_tests) {
  preprocessor.addPPCallbacks(
      std::make_unique<PreprocessingWatcher>(preprocessor, index, scope, header_tests));
}

}  // namespace opkiln::daemon
