#include "daemon/worker/frontend.hpp"

#include <clang/AST/ASTConsumer.h>
#include <clang/Basic/DiagnosticLex.h>
#include <clang/Basic/DiagnosticSema.h>
#include <clang/CodeGen/CodeGenAction.h>
#include <clang/Frontend/CompilerInstance.h>
#include <clang/Frontend/TextDiagnosticPrinter.h>
#include <clang/Lex/Preprocessor.h>
#include <clang/Tooling/Tooling.h>

#include "client/protocol/cpu.hpp"
#include "client/protocol/unnamed_variables.hpp"
#include "daemon/worker/action.hpp"
#include "daemon/worker/reinterpretation.hpp"
#include "daemon/worker/unnamed_variables.hpp"

namespace opkiln::daemon {
namespace {

class ErrorCollector : public clang::DiagnosticConsumer {
 public:
  explicit ErrorCollector(FrontendResult& result)
      : m_errors(result.errors), m_warnings(result.warnings) {}

  void BeginSourceFile(const clang::LangOptions& language,
                       const clang::Preprocessor* preprocessor) override {
    m_printer.BeginSourceFile(language, preprocessor);
  }
  void EndSourceFile() override { m_printer.EndSourceFile(); }

  void HandleDiagnostic(clang::DiagnosticsEngine::Level level,
                        const clang::Diagnostic& info) override {
    DiagnosticConsumer::HandleDiagnostic(level, info);
    if (level >= clang::DiagnosticsEngine::Error) {
      m_errors.push_back(locate(info));
      m_errors.back().is_fatal = level == clang::DiagnosticsEngine::Fatal;
    }
    if (level != clang::DiagnosticsEngine::Note) {
      m_follows_error = level >= clang::DiagnosticsEngine::Error;
    }
    m_printer.HandleDiagnostic(level, info);
    (m_follows_error ? m_errors.back().text : m_warnings) += std::exchange(m_text, "");
  }

 private:
  static Complaint locate(const clang::Diagnostic& info) {
    const clang::SourceLocation place = info.getLocation();
    if (place.isInvalid()) {
      return {.another_compiler_may_accept = true};
    }
    const clang::SourceManager& sources = info.getSourceManager();
    return {.file = sources.getFilename(sources.getExpansionLoc(place)).str(),
            .line = sources.getExpansionLineNumber(place),
            .in_system_header = sources.isInSystemHeader(place),
            .another_compiler_may_accept = info.getID() == clang::diag::err_pp_file_not_found ||
                                           info.getID() == clang::diag::err_exceptions_disabled,
            .is_missing_header = info.getID() == clang::diag::err_pp_file_not_found};
  }

  std::vector<Complaint>& m_errors;
  std::string& m_warnings;
  bool m_follows_error = false;
  std::string m_text;
  llvm::raw_string_ostream m_stream{m_text};
  clang::TextDiagnosticPrinter m_printer{m_stream, new clang::DiagnosticOptions};
};

class IncludeRecorder : public clang::PPCallbacks {
 public:
  IncludeRecorder(FrontendResult& result, bool skip_missing)
      : m_result(result), m_skip_missing(skip_missing) {}

  bool FileNotFound(llvm::StringRef name) override {
    m_result.missing_headers.push_back(name.str());
    return m_skip_missing;
  }

  void InclusionDirective(clang::SourceLocation, const clang::Token&, llvm::StringRef, bool,
                          clang::CharSourceRange, clang::OptionalFileEntryRef file, llvm::StringRef,
                          llvm::StringRef, const clang::Module*, bool,
                          clang::SrcMgr::CharacteristicKind) override {
    if (file) {
      m_result.files_read.push_back(file->getName().str());
    }
  }

  void HasInclude(clang::SourceLocation, llvm::StringRef name, bool is_angled,
                  clang::OptionalFileEntryRef, clang::SrcMgr::CharacteristicKind) override {
    m_result.header_tests.push_back({name.str(), !is_angled, true, true});
  }

 private:
  FrontendResult& m_result;
  bool m_skip_missing;
};

class ScanAction : public clang::ASTFrontendAction {
 public:
  explicit ScanAction(FrontendResult& result) : m_result(result) {}

  std::unique_ptr<clang::ASTConsumer> CreateASTConsumer(clang::CompilerInstance& compiler,
                                                        llvm::StringRef) override {
    compiler.getFrontendOpts().SkipFunctionBodies = true;
    compiler.getPreprocessor().addPPCallbacks(
        std::make_unique<IncludeRecorder>(m_result, compiler.getLangOpts().CUDA != 0));
    auto finder = std::make_unique<UnnamedVariableFinder>(compiler.getSourceManager());
    m_finder = finder.get();
    compiler.getPreprocessor().setTokenWatcher(
        [this, &sources = compiler.getSourceManager()](const clang::Token& token) {
          m_finder->watch(token);
          if (token.getLocation().isValid() && !sources.isInSystemHeader(token.getLocation()) &&
              !sources.isInSystemMacro(token.getLocation())) {
            m_reinterpretation.watch(token);
          }
        });
    return finder;
  }

  void EndSourceFileAction() override {
    clang::CompilerInstance& compiler = getCompilerInstance();
    m_result.functions = read_signatures(compiler.getASTContext());
    const auto report = [&](const char* name) {
      m_result.functions.push_back(
          {.function = {
               .name = name, .kind = client::FunctionKind::variable, .params = {client::Param()}}});
    };
    if (compiler.getLangOpts().CUDA && m_finder->has_found_any(compiler.getASTContext())) {
      report(client::k_unnamed_variables);
    }
    const auto is_writable = [](const Scanned& scanned) {
      return scanned.function.kind == client::FunctionKind::variable;
    };
    if (m_reinterpretation.has_found_any() &&
        std::ranges::any_of(m_result.functions, is_writable)) {
      report(client::k_reinterpreted_memory);
    }
    // The predefined ones only: a source that defines __AVX2__ itself gains no instruction by it.
    const auto note_macro = [&](const std::string& name) {
      if (compiler.getPreprocessor().getPredefines().find("#define " + name + " ") !=
          std::string::npos) {
        m_result.macros.push_back(name);
      }
    };
    note_macro("__x86_64__");
    for (const client::CpuFeature& feature : client::x86_features()) {
      note_macro(feature.macro);
    }
  }

 private:
  FrontendResult& m_result;
  UnnamedVariableFinder* m_finder = nullptr;
  ReinterpretationFinder m_reinterpretation;
};

}  // namespace

void run_action(std::unique_ptr<clang::FrontendAction> action, const WorkerSource& source,
                Words arguments, FrontendResult& result, FileSystemPointer disk) {
  const auto given = llvm::makeIntrusiveRefCnt<llvm::vfs::InMemoryFileSystem>();
  given->addFile(source.path, 0, llvm::MemoryBuffer::getMemBuffer(source.text));
  const auto files = llvm::makeIntrusiveRefCnt<llvm::vfs::OverlayFileSystem>(std::move(disk));
  files->pushOverlay(given);
  const auto manager =
      llvm::makeIntrusiveRefCnt<clang::FileManager>(clang::FileSystemOptions(), files);

  arguments.insert(arguments.begin(), "clang++");
  arguments.push_back(source.path);
  ErrorCollector collector(result);
  clang::tooling::ToolInvocation invocation(std::move(arguments), std::move(action), manager.get());
  invocation.setDiagnosticConsumer(&collector);
  if (!invocation.run() && result.errors.empty()) {
    result.errors.push_back(
        {.text = "Clang does not accept these flags.\n", .another_compiler_may_accept = true});
  }
}

FrontendResult scan_source(const WorkerSource& source, const Words& arguments) {
  FrontendResult result;
  Words words = arguments;
  // Clang would carry on with its guess at a misspelled name.
  words.insert(words.end(), {"-fsyntax-only", "-fparse-all-comments", "-ferror-limit=0", "-w",
                             "-fno-spell-checking"});
  run_action(std::make_unique<ScanAction>(result), source, words, result);
  return result;
}

FrontendResult compile_source(const WorkerSource& source, const Words& arguments,
                              const std::string& object) {
  FrontendResult result;
  Words words = arguments;
  words.insert(words.end(), {"-c", "-o", object});
  run_action(std::make_unique<clang::EmitObjAction>(), source, words, result);
  return result;
}

}  // namespace opkiln::daemon
