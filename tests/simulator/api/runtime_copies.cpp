// Preloading replaces only calls that go through the loader. A library that has the runtime linked
// in, or that opens libcudart by name, needs that copy's functions overwritten with jumps to ours.
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/simulator/api/entry.hpp"
#include "tests/simulator/api/jumps.hpp"
#include "tests/simulator/gpu/elf_file.hpp"

namespace simulator {
namespace {

constexpr u64 k_function_alignment = 16;

// The variants for per-thread streams get the legacy stream, which orders more.
void redirect(char* function, u64 size, std::string_view name) {
  const bool is_per_thread = name.ends_with("_ptsz") || name.ends_with("_ptds");
  void* own = own_function(std::string(name.substr(0, name.size() - (is_per_thread ? 5 : 0))));
  const std::string code =
      own != nullptr ? code_jumping_to(own)
                     : code_jumping_to(reinterpret_cast<void*>(refuse_runtime_call), name.data());
  if ((own != nullptr || name.starts_with("cuda")) &&
      code.size() <= round_up(size, k_function_alignment)) {
    overwrite_code(function, code);
  }
}

bool is_of_runtime(std::string_view name) {
  return name.starts_with("__cuda") ||
         (name.starts_with("cuda") && name.size() > 4 && name[4] < 'a');
}

void redirect_functions(const ElfFile& file, char* base, const char* table, const char* strings) {
  const std::string_view names = file.content(strings);
  const std::span<const Elf64_Sym> symbols = file.symbols(table);
  const auto is_function = [](const Elf64_Sym& symbol) {
    return ELF64_ST_TYPE(symbol.st_info) == STT_FUNC && symbol.st_shndx != SHN_UNDEF;
  };
  const bool has_runtime = std::any_of(symbols.begin(), symbols.end(), [&](const Elf64_Sym& it) {
    return is_function(it) && std::strcmp(&names[it.st_name], "__cudaRegisterFatBinary") == 0;
  });
  for (const Elf64_Sym& symbol : has_runtime ? symbols : symbols.first(0)) {
    if (is_function(symbol) && is_of_runtime(&names[symbol.st_name])) {
      redirect(base + symbol.st_value, symbol.st_size, &names[symbol.st_name]);
    }
  }
}

void redirect_runtime_in(const link_map& library) {
  const int descriptor =
      open(library.l_name[0] != '\0' ? library.l_name : "/proc/self/exe", O_RDONLY | O_CLOEXEC);
  struct stat status{};
  fstat(descriptor, &status);
  void* image = mmap(nullptr, status.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  close(descriptor);
  if (image == MAP_FAILED) {
    return;
  }
  const ElfFile file(static_cast<char*>(image));
  auto* base = reinterpret_cast<char*>(library.l_addr);
  const std::string_view imports = file.content(".dynstr");
  // Every copy of the runtime opens the driver, which spares most libraries the search.
  if (std::strstr(library.l_name, "/libcudart") != nullptr) {
    redirect_functions(file, base, ".dynsym", ".dynstr");
  } else if (imports.find("dlopen") != imports.npos && imports.find("libcudart") == imports.npos) {
    redirect_functions(file, base, ".symtab", ".strtab");
  }
  munmap(image, status.st_size);
}

}  // namespace
}  // namespace simulator

// Each library and program calls this profiling hook, if there is one, just before its
// constructors.
EXPORT void __gmon_start__() {
  Dl_info place{};
  link_map* caller = nullptr;
  dladdr1(__builtin_return_address(0), &place, reinterpret_cast<void**>(&caller), RTLD_DL_LINKMAP);
  if (caller != nullptr && caller->l_ld != _DYNAMIC) {
    simulator::redirect_runtime_in(*caller);
  }
}
