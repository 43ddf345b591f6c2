#include "daemon/worker/bindings/bindings.hpp"

#include <clang/CodeGen/BackendUtil.h>
#include <clang/Frontend/CompilerInstance.h>
#include <clang/Frontend/FrontendActions.h>
#include <clang/Frontend/MultiplexConsumer.h>
#include <clang/Sema/Sema.h>
#include <fcntl.h>
#include <llvm/IR/LLVMContext.h>
#include <llvm/Support/Endian.h>

#include "base/error.hpp"
#include "base/file.hpp"
#include "daemon/worker/action.hpp"
#include "daemon/worker/backend.hpp"
#include "daemon/worker/bindings/equivalence.hpp"
#include "daemon/worker/bindings/mounts.hpp"
#include "daemon/worker/bindings/preprocessing.hpp"

namespace opkiln::daemon {
namespace {

// Its file is Clang's own, then the packed index, then the size of the former in 8 bytes.
constexpr const char* k_precompiled_file = "/opkiln-headers/torch.pch";
using FileSize = llvm::support::ulittle64_t;

// Clang would leave the virtual functions of every class that the header uses to each source, where
// they take most of the time. This instantiates them at the header's last declaration.
class VirtualsAhead : public clang::ASTConsumer {
 public:
  explicit VirtualsAhead(clang::CompilerInstance& compiler) : m_compiler(compiler) {}

  bool HandleTopLevelDecl(clang::DeclGroupRef group) override {
    const auto* space = llvm::dyn_cast<clang::NamespaceDecl>(*group.begin());
    if (space && space->getName() == "opkiln_ahead") {
      do {
        m_compiler.getSema().PerformPendingInstantiations();
      } while (m_compiler.getSema().DefineUsedVTables());
    }
    return true;
  }

 private:
  clang::CompilerInstance& m_compiler;
};

class PrecompileAction : public clang::GeneratePCHAction {
 public:
  explicit PrecompileAction(HeaderIndex& index) : m_index(index) {}

  bool BeginSourceFileAction(clang::CompilerInstance& compiler) override {
    compiler.getFrontendOpts().DisableFree = true;
    record_index(compiler.getPreprocessor(), m_index);
    return GeneratePCHAction::BeginSourceFileAction(compiler);
  }

  std::unique_ptr<clang::ASTConsumer> CreateASTConsumer(clang::CompilerInstance& compiler,
                                                        llvm::StringRef file) override {
    std::vector<std::unique_ptr<clang::ASTConsumer>> both;
    both.push_back(GeneratePCHAction::CreateASTConsumer(compiler, file));
    both.push_back(std::make_unique<VirtualsAhead>(compiler));
    return both[0] ? std::make_unique<clang::MultiplexConsumer>(std::move(both)) : nullptr;
  }

 private:
  HeaderIndex& m_index;
};

// Stands between the parser and the code generator, and writes the object unless it is refused.
class CheckedGenerator : public clang::MultiplexConsumer {
 public:
  CheckedGenerator(std::vector<std::unique_ptr<clang::ASTConsumer>> only,
                   clang::CodeGenerator& generator, clang::CompilerInstance& compiler,
                   SourceScope& scope)
      : MultiplexConsumer(std::move(only)),
        m_generator(generator),
        m_compiler(compiler),
        m_scope(scope) {}

  // The header's variables with initialisers wait until the source includes their files.
  void HandleInterestingDecl(clang::DeclGroupRef group) override {
    for (clang::Decl* declaration : group) {
      if (!m_scope.is_visible(declaration->getLocation()) &&
          m_compiler.getASTContext().DeclMustBeEmitted(declaration)) {
        m_waiting.push_back(declaration);
      } else {
        MultiplexConsumer::HandleInterestingDecl(clang::DeclGroupRef(declaration));
      }
    }
  }

  // This comes at the end, when all that the source includes is known.
  void HandleVTable(clang::CXXRecordDecl* record) override {
    if (m_scope.is_visible(record->getLocation())) {
      MultiplexConsumer::HandleVTable(record);
    }
  }

  bool HandleTopLevelDecl(clang::DeclGroupRef group) override {
    release_included();
    for (const clang::Decl* declaration : group) {
      check_declaration(*declaration, m_scope);
    }
    return m_scope.refusal().empty() && MultiplexConsumer::HandleTopLevelDecl(group);
  }

  void HandleTranslationUnit(clang::ASTContext& context) override {
    release_included();
    MultiplexConsumer::HandleTranslationUnit(context);
    if (m_compiler.getDiagnostics().hasErrorOccurred()) {
      return;
    }
    check_equivalence(m_generator, m_scope);
    if (m_scope.refusal().empty()) {
      clang::EmitBackendOutput(
          m_compiler.getDiagnostics(), m_compiler.getHeaderSearchOpts(),
          m_compiler.getCodeGenOpts(), m_compiler.getTargetOpts(), m_compiler.getLangOpts(),
          m_compiler.getTarget().getDataLayoutString(), m_generator.GetModule(),
          clang::Backend_EmitObj, m_compiler.getFileManager().getVirtualFileSystemPtr(),
          m_compiler.createDefaultOutputFile());
    }
  }

 private:
  void release_included() {
    const size_t count = m_scope.files_read().size();
    if (std::exchange(m_files_read, count) != count) {
      for (clang::Decl* declaration : std::exchange(m_waiting, {})) {
        HandleInterestingDecl(clang::DeclGroupRef(declaration));
      }
    }
  }

  clang::CodeGenerator& m_generator;
  clang::CompilerInstance& m_compiler;
  SourceScope& m_scope;
  std::vector<clang::Decl*> m_waiting;
  size_t m_files_read = 0;
};

class BindingsAction : public clang::ASTFrontendAction {
 public:
  BindingsAction(const BindingsJob& job, const HeaderIndex& index, BindingsResult& result)
      : m_job(job), m_index(index), m_result(result) {}

  std::unique_ptr<clang::ASTConsumer> CreateASTConsumer(clang::CompilerInstance& compiler,
                                                        llvm::StringRef file) override {
    // Nothing is freed, as the process is about to end.
    compiler.getFrontendOpts().DisableFree = compiler.getCodeGenOpts().DisableFree = true;
    auto* context = new llvm::LLVMContext;
    context->setDiscardValueNames(true);
    m_scope.emplace(m_job, m_index, compiler.getSourceManager());
    watch_preprocessing(compiler.getPreprocessor(), m_index, *m_scope, m_result.header_tests);
    clang::CodeGenerator* generator = clang::CreateLLVMCodeGen(
        compiler.getDiagnostics(), file, compiler.getFileManager().getVirtualFileSystemPtr(),
        compiler.getHeaderSearchOpts(), compiler.getPreprocessorOpts(), compiler.getCodeGenOpts(),
        *context);
    std::vector<std::unique_ptr<clang::ASTConsumer>> only;
    only.emplace_back(generator);
    return std::make_unique<CheckedGenerator>(std::move(only), *generator, compiler, *m_scope);
  }

  void EndSourceFileAction() override {
    if (m_scope) {
      m_result.refusal = m_scope->refusal();
      m_result.files_read = m_scope->files_read();
    }
  }

 private:
  const BindingsJob& m_job;
  const HeaderIndex& m_index;
  BindingsResult& m_result;
  std::optional<SourceScope> m_scope;
};

void precompile(const BindingsJob& job, const FileSystemPointer& disk, FrontendResult& said,
                BindingsResult& result) {
  HeaderIndex index{job.source};
  run_action(std::make_unique<PrecompileAction>(index), job.source,
             job.arguments + Words{"-o", job.output, "-x", "c++-header"}, said, disk);
  result.files_read = index.files;
  result.header_tests = index.header_tests;
  if (said.errors.empty()) {
    File file(job.output, O_WRONLY | O_APPEND);
    const FileSize size(file.size());
    file.write(pack(index).append(reinterpret_cast<const char*>(&size), sizeof(size)));
  }
}

void compile_after_header(const BindingsJob& job, const FileSystemPointer& disk,
                          FrontendResult& said, BindingsResult& result) {
  const auto header = llvm::MemoryBuffer::getFile(job.header, false, false);
  if (!header || (*header)->getBufferSize() < sizeof(FileSize)) {
    fail("the precompiled header is gone");
  }
  const llvm::StringRef whole = (*header)->getBuffer().drop_back(sizeof(FileSize));
  const std::uint64_t size = llvm::support::endian::read64le(whole.end());
  const auto index = unpack<HeaderIndex>(whole.substr(size));
  const auto given = llvm::makeIntrusiveRefCnt<llvm::vfs::InMemoryFileSystem>();
  given->addFile(k_precompiled_file, 0,
                 llvm::MemoryBuffer::getMemBuffer(whole.substr(0, size), "", false));
  given->addFile(index.source.path, 0, llvm::MemoryBuffer::getMemBuffer(index.source.text));
  given->addFile(k_gcc_macros_file, 0,
                 llvm::MemoryBuffer::getMemBufferCopy(gcc_macros_text(job, index)));
  given->addFile(k_defines_file, 0, llvm::MemoryBuffer::getMemBufferCopy(defines_text(job)));
  const auto files = llvm::makeIntrusiveRefCnt<llvm::vfs::OverlayFileSystem>(disk);
  files->pushOverlay(given);
  enable_code_generators();
  result.header_tests = index.header_tests;
  // The daemon has checked the header's inputs by their contents, and knows which flags may differ.
  const Words first{"-Xclang",  "-fno-validate-pch", "-include-pch", k_precompiled_file,
                    "-include", k_gcc_macros_file,   "-include",     k_defines_file};
  run_action(std::make_unique<BindingsAction>(job, index, result), job.source,
             first + job.arguments + Words{"-c", "-o", job.output, "-x", "c++"}, said, files);
}

}  // namespace

BindingsResult work_on_bindings(const BindingsJob& job) {
  const auto mounts = llvm::makeIntrusiveRefCnt<Mounts>(job.mounted);
  BindingsResult result;
  FrontendResult said;
  (job.header.empty() ? precompile : compile_after_header)(job, mounts, said, result);
  if (result.refusal.empty() && !said.errors.empty()) {
    result.refusal = said.errors[0].text.substr(0, said.errors[0].text.find("\n  "));
  }
  result.warnings = said.warnings;
  for (size_t number = 0; number < job.mounted.size(); ++number) {
    replace_all(result.warnings, mount_point(number) + "/", job.mounted[number] + "/");
  }
  for (std::string& path : result.files_read) {
    path = mounts->on_disk(path);
  }
  return result;
}

}  // namespace opkiln::daemon
