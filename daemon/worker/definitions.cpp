#include "daemon/worker/definitions.hpp"

#include <clang/AST/ASTConsumer.h>
#include <clang/AST/Attr.h>
#include <clang/AST/DeclTemplate.h>
#include <clang/AST/Mangle.h>
#include <clang/Frontend/CompilerInstance.h>
#include <clang/Lex/Preprocessor.h>
#include <clang/Tooling/Tooling.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/error.hpp"
#include "client/protocol/limits.hpp"

namespace opkiln::daemon {
namespace {

// Reads the declarations of the package's own code. Function bodies have been skipped.
class DefinitionReader {
 public:
  DefinitionReader(clang::ASTContext& context, Definitions& found)
      : m_context(context), m_names(context), m_found(found) {}

  void read(const clang::Decl* declaration) {
    if (declaration == nullptr || declaration->isImplicit() || !is_own(*declaration)) {
      return;
    }
    if (const auto* visibility = declaration->getAttr<clang::VisibilityAttr>();
        visibility != nullptr && visibility->getVisibility() != clang::VisibilityAttr::Default) {
      refuse("hides", *declaration);
    }
    if (llvm::isa<clang::FileScopeAsmDecl>(declaration)) {
      refuse("has", *declaration);
    } else if (const auto* pattern = llvm::dyn_cast<clang::TemplateDecl>(declaration)) {
      read(pattern->getTemplatedDecl());
    } else if (const auto* function = llvm::dyn_cast<clang::FunctionDecl>(declaration)) {
      read_function(*function);
    } else if (const auto* variable = llvm::dyn_cast<clang::VarDecl>(declaration)) {
      read_variable(*variable);
    } else if (const auto* scope = llvm::dyn_cast<clang::DeclContext>(declaration)) {
      std::ranges::for_each(scope->decls(), [this](const clang::Decl* inner) { read(inner); });
    }
  }

 private:
  // An explicit instantiation stands where it is asked for.
  bool is_own(const clang::Decl& declaration) const {
    clang::SourceLocation place = declaration.getLocation();
    const auto* function = llvm::dyn_cast<clang::FunctionDecl>(&declaration);
    if (function != nullptr && function->getPointOfInstantiation().isValid() &&
        function->getTemplateSpecializationKind() == clang::TSK_ExplicitInstantiationDefinition) {
      place = function->getPointOfInstantiation();
    }
    return !m_context.getSourceManager().isInSystemHeader(place);
  }

  void refuse(std::string_view verb, const clang::Decl& declaration) {
    const auto* named = llvm::dyn_cast<clang::NamedDecl>(&declaration);
    if (m_found.obstacle.empty()) {
      m_found.obstacle = fmt::format(
          "it {} {}", verb, named != nullptr ? named->getQualifiedNameAsString() : "assembly code");
    }
  }

  static bool is_exported(clang::GVALinkage linkage) {
    return linkage == clang::GVA_StrongExternal || linkage == clang::GVA_StrongODR;
  }

  // A stub keeps only the registers of the usual convention, and stands for just one symbol.
  static bool can_have_stub(const clang::FunctionDecl& function) {
    const auto is_scalable = [](auto* parameter) { return parameter->getType()->isSizelessType(); };
    return !llvm::isa<clang::CXXConstructorDecl, clang::CXXDestructorDecl>(function) &&
           !function.isMultiVersion() && !function.hasDefiningAttr() && !function.isWeak() &&
           !function.hasAttr<clang::AsmLabelAttr>() &&
           function.getVisibility() == clang::DefaultVisibility &&
           function.getType()->castAs<clang::FunctionType>()->getCallConv() == clang::CC_C &&
           !function.getReturnType()->isSizelessType() &&
           std::ranges::none_of(function.parameters(), is_scalable);
  }

  void read_function(const clang::FunctionDecl& function) {
    if (function.hasAttr<clang::ConstructorAttr>() || function.hasAttr<clang::DestructorAttr>()) {
      refuse("runs, as it is loaded or unloaded,", function);
    }
    if (function.isInvalidDecl() || !function.isExternallyVisible()) {
      return;
    }
    if (function.hasAttr<clang::CUDAGlobalAttr>()) {
      (function.isDefined() ? m_found.kernels : m_found.foreign_kernels)
          .push_back(function.getQualifiedNameAsString());
      return;
    }
    const bool is_for_device =
        function.hasAttr<clang::CUDADeviceAttr>() && !function.hasAttr<clang::CUDAHostAttr>();
    if (function.isTemplated() || is_for_device) {
      return;
    }
    if (!function.isDefined()) {
      m_found.imports.push_back(m_names.getName(&function));
    } else if (function.isThisDeclarationADefinition() &&
               is_exported(m_context.GetGVALinkageForFunction(&function))) {
      add_function(function);
    }
  }

  void add_function(const clang::FunctionDecl& function) {
    const auto* method = llvm::dyn_cast<clang::CXXMethodDecl>(&function);
    if (!can_have_stub(function) || (method != nullptr && method->isVirtual())) {
      refuse("defines what no stub can stand for,", function);
    } else if (function.isExternC() ||
               function.getType()->castAs<clang::FunctionProtoType>()->isNothrow()) {
      refuse("could not report a failed compile from", function);
    } else {
      m_found.functions.push_back(m_names.getName(&function));
    }
  }

  bool needs_no_code(const clang::VarDecl& variable) const {
    const clang::Expr* value = variable.getInit();
    if (variable.isConstexpr()) {
      return true;
    }
    // Which instantiations there are shows only in the bodies.
    if (variable.isTemplated()) {
      return variable.getType()->isScalarType() &&
             (value == nullptr || (!value->isValueDependent() && value->isEvaluatable(m_context)));
    }
    const auto* construction = llvm::dyn_cast_or_null<clang::CXXConstructExpr>(value);
    const bool is_zeroed = value == nullptr || (construction != nullptr &&
                                                construction->getConstructor()->isTrivial() &&
                                                construction->getNumArgs() == 0);
    return (is_zeroed || variable.hasConstantInitialization()) &&
           variable.needsDestruction(m_context) == clang::QualType::DK_none;
  }

  // A device variable is private to its file, and so comes with it.
  void read_variable(const clang::VarDecl& variable) {
    const auto* constant = variable.getAttr<clang::CUDAConstantAttr>();
    const bool is_on_device = variable.hasAttr<clang::CUDADeviceAttr>() ||
                              variable.hasAttr<clang::CUDASharedAttr>() ||
                              (constant != nullptr && !constant->isImplicit());
    const bool is_managed = variable.hasAttr<clang::AnnotateAttr>();
    if (variable.isInvalidDecl() || !variable.hasGlobalStorage() || (is_on_device && !is_managed)) {
      return;
    }
    if (variable.isThisDeclarationADefinition() == clang::VarDecl::DeclarationOnly) {
      if (!variable.isTemplated() && variable.hasExternalStorage()) {
        m_found.imports.push_back(m_names.getName(&variable));
      }
    } else if (!variable.isTemplated() &&
               is_exported(m_context.GetGVALinkageForVariable(&variable))) {
      refuse("exports the variable", variable);
    } else if (!needs_no_code(variable)) {
      refuse("runs code to initialise or destroy", variable);
    }
  }

  clang::ASTContext& m_context;
  clang::ASTNameGenerator m_names;
  Definitions& m_found;
};

// Forks where the shared text ends. Each child reads one source's rest, and leaves its result in a
// file. That costs milliseconds, where a precompiled header would take seconds to write.
class SharedParse {
 public:
  explicit SharedParse(const WorkerJob& job) : m_job(job) {}

  void note_error(const std::string& text) {
    m_found.obstacle =
        m_found.obstacle.empty() ? "Clang cannot read it: " + text : m_found.obstacle;
  }

  void branch(clang::Preprocessor& preprocessor, clang::SourceLocation place) {
    for (size_t index = 1; index < m_job.sources.size(); ++index) {
      const pid_t child = fork();
      if (child == 0) {
        m_is_child = true;
        enter(preprocessor, m_job.sources[index], place);
        return;
      }
      int status = -1;
      if (child > 0 && waitpid(child, &status, 0) == child && status == 0) {
        results.push_back(unpack<Definitions>(client::read_output(m_job.library)));
      } else {
        results.push_back({.obstacle = "Clang cannot read it"});
      }
    }
  }

  void finish(clang::ASTContext& context, const std::vector<const clang::Decl*>& declarations) {
    if (!m_is_child) {
      return;
    }
    DefinitionReader reader(context, m_found);
    std::ranges::for_each(declarations, [&](const clang::Decl* each) { reader.read(each); });
    const clang::SourceManager& sources = context.getSourceManager();
    for (auto file = sources.fileinfo_begin(); file != sources.fileinfo_end(); ++file) {
      const std::string path = file->first.getName().str();
      const auto holds_it = [&](auto& folder) { return path.starts_with(folder + "/"); };
      if (std::ranges::none_of(m_job.toolkit_dirs, holds_it) && is_present(path)) {
        m_found.files_read.push_back(path);
      }
    }
    write_file(m_job.library, pack(m_found));
    std::_Exit(0);
  }

  // Whatever has kept a child from finishing, it must not go on as its parent.
  void end_child() const {
    if (m_is_child) {
      std::_Exit(1);
    }
  }

  std::vector<Definitions> results;

 private:
  static void enter(clang::Preprocessor& preprocessor, const WorkerSource& rest,
                    clang::SourceLocation place) {
    clang::SourceManager& sources = preprocessor.getSourceManager();
    const clang::FileEntryRef file = preprocessor.getFileManager().getVirtualFileRef(
        rest.path + " (after its headers)", static_cast<off_t>(rest.text.size()), 0);
    sources.overrideFileContents(file, llvm::MemoryBuffer::getMemBuffer(rest.text));
    preprocessor.EnterSourceFile(sources.createFileID(file, place, clang::SrcMgr::C_User), nullptr,
                                 place);
  }

  const WorkerJob& m_job;
  Definitions m_found;
  bool m_is_child = false;
};

class BranchPragma : public clang::PragmaHandler {
 public:
  explicit BranchPragma(SharedParse& parse) : PragmaHandler("opkiln_branch"), m_parse(parse) {}

  void HandlePragma(clang::Preprocessor& preprocessor, clang::PragmaIntroducer introducer,
                    clang::Token&) override {
    preprocessor.DiscardUntilEndOfDirective();
    m_parse.branch(preprocessor, introducer.Loc);
  }

 private:
  SharedParse& m_parse;
};

// Explicit instantiations arrive here too, though they are in no scope's list.
class TopLevelCollector : public clang::ASTConsumer {
 public:
  explicit TopLevelCollector(SharedParse& parse) : m_parse(parse) {}

  bool HandleTopLevelDecl(clang::DeclGroupRef group) override {
    m_declarations.insert(m_declarations.end(), group.begin(), group.end());
    return true;
  }
  void HandleCXXStaticMemberVarInstantiation(clang::VarDecl* variable) override {
    m_declarations.push_back(variable);
  }
  void HandleTranslationUnit(clang::ASTContext& context) override {
    m_parse.finish(context, m_declarations);
  }

 private:
  SharedParse& m_parse;
  std::vector<const clang::Decl*> m_declarations;
};

class DefinitionsAction : public clang::ASTFrontendAction {
 public:
  explicit DefinitionsAction(SharedParse& parse) : m_parse(parse) {}

  std::unique_ptr<clang::ASTConsumer> CreateASTConsumer(clang::CompilerInstance& compiler,
                                                        llvm::StringRef) override {
    compiler.getFrontendOpts().SkipFunctionBodies = true;
    compiler.getPreprocessor().AddPragmaHandler(new BranchPragma(m_parse));
    return std::make_unique<TopLevelCollector>(m_parse);
  }

 private:
  SharedParse& m_parse;
};

// CUDA's own headers are written for nvcc, and what Clang makes of them decides nothing.
class OwnErrorWatcher : public clang::DiagnosticConsumer {
 public:
  explicit OwnErrorWatcher(SharedParse& parse) : m_parse(parse) {}

  void HandleDiagnostic(clang::DiagnosticsEngine::Level level,
                        const clang::Diagnostic& info) override {
    const clang::SourceLocation place = info.getLocation();
    const bool is_own = place.isInvalid() || !info.getSourceManager().isInSystemHeader(place);
    if (level == clang::DiagnosticsEngine::Fatal ||
        (level == clang::DiagnosticsEngine::Error && is_own)) {
      llvm::SmallString<256> text;
      info.FormatDiagnostic(text);
      m_parse.note_error(
          (place.isValid() ? place.printToString(info.getSourceManager()) + ": " : "") +
          text.c_str());
    }
  }

 private:
  SharedParse& m_parse;
};

}  // namespace

std::vector<Definitions> list_definitions(const WorkerJob& job, const Words& arguments) {
  const std::string path = job.sources.at(0).path + " (its headers)";
  const std::string text = job.sources[0].text + "\n#pragma opkiln_branch\n";
  const auto given = llvm::makeIntrusiveRefCnt<llvm::vfs::InMemoryFileSystem>();
  given->addFile(path, 0, llvm::MemoryBuffer::getMemBuffer(text));
  const auto files =
      llvm::makeIntrusiveRefCnt<llvm::vfs::OverlayFileSystem>(llvm::vfs::getRealFileSystem());
  files->pushOverlay(given);
  const auto manager =
      llvm::makeIntrusiveRefCnt<clang::FileManager>(clang::FileSystemOptions(), files);
  SharedParse parse(job);
  OwnErrorWatcher watcher(parse);
  clang::tooling::ToolInvocation invocation(
      Words{"clang++"} + arguments +
          Words{"-fsyntax-only", "-ferror-limit=0", "-w", "-fno-spell-checking", "-Xclang",
                "-fcuda-allow-variadic-functions", path},
      std::make_unique<DefinitionsAction>(parse), manager.get());
  invocation.setDiagnosticConsumer(&watcher);
  invocation.run();
  parse.end_child();
  parse.results.resize(job.sources.size() - 1, {.obstacle = "Clang cannot read it"});
  return parse.results;
}

}  // namespace opkiln::daemon
