#include "daemon/worker/backend.hpp"

#include <dlfcn.h>
#include <gnu/lib-names.h>
#include <link.h>
#include <lld/Common/Driver.h>
#include <llvm/Passes/PassPlugin.h>
#include <llvm/Support/TargetSelect.h>

#include "client/protocol/cpu.hpp"

LLD_HAS_DRIVER(elf)

// LLVM and LLD refer to every code generator and to Polly. The build points the generators that we
// leave out at the first function, and the second replaces Polly, which halves the program's size.
extern "C" void opkiln_omitted_target() {}

llvm::PassPluginLibraryInfo getPollyPluginInfo() {
  return {LLVM_PLUGIN_API_VERSION, "Polly", "omitted", [](llvm::PassBuilder&) {}};
}

namespace opkiln::daemon {
namespace {

const char* path_of_library(const char* soname) {
  link_map* module = nullptr;
  dlinfo(dlopen(soname, RTLD_LAZY), RTLD_DI_LINKMAP, static_cast<void*>(&module));
  return module->l_name;
}

}  // namespace

void enable_code_generators() {
  llvm::InitializeAllTargets();
  llvm::InitializeAllTargetMCs();
  llvm::InitializeAllAsmPrinters();
  llvm::InitializeAllAsmParsers();
}

std::string link_library(const Words& objects, const std::string& architecture,
                         const std::string& library) {
  std::vector<const char*> arguments{"ld.lld",         "-shared",     "--gc-sections",
                                     "--eh-frame-hdr", "--threads=1", "-z",
                                     "noexecstack",    "-o",          library.c_str()};
  for (const std::string& object : objects) {
    arguments.push_back(object.c_str());
  }
  // Even code with no header may call memcpy or expf, and a library cannot count on its host
  // process for those. There is no C library here for another architecture.
  if (architecture == client::detect_cpu().architecture) {
    arguments.insert(arguments.end(), {"-z", "defs", "--as-needed", path_of_library(LIBC_SO),
                                       path_of_library(LIBM_SO)});
  }
  std::string complaints;
  llvm::raw_string_ostream stream(complaints);
  const bool linked = lld::elf::link(arguments, stream, stream, false, false);
  return linked ? "" : complaints;
}

}  // namespace opkiln::daemon
