#include <algorithm>
#include <cstdlib>

#include "tests/simulator/gpu/elf_file.hpp"
#include "tests/simulator/gpu/images.hpp"
#include "tests/simulator/preload/keep_ptx.hpp"

namespace simulator {
namespace {

enum InfoTag : u8 {
  k_max_threads = 0x05,
  k_parameter = 0x17,
  k_registers = 0x2f,
  k_large_parameter = 0x45
};

// Calls visit(tag, payload) for those records of a .nv.info section that have a payload.
template <class Visit>
void for_each_record(std::string_view info, const Visit& visit) {
  constexpr char k_has_payload = 4;
  while (info.size() >= 4) {
    const u32 size = info[0] == k_has_payload ? load<u16>(&info[2]) : 0;
    if (size > 0) {
      visit(static_cast<u8>(info[1]), info.data() + 4);
    }
    info.remove_prefix(4 + size);
  }
}

const char* after(std::string_view text, std::string_view mark) {
  const std::size_t at = text.find(mark);
  require(at != text.npos, CUDA_ERROR_INVALID_IMAGE, "the cubin does not say what made it");
  return text.data() + at + mark.size();
}

Target target_of(const ElfFile& file) {
  const Elf64_Ehdr& header = file.header();
  if (header.e_ident[EI_ABIVERSION] == 7) {
    // Minor versions became compatible in CUDA 11.
    const int version = static_cast<int>(header.e_version);
    return {.capability = static_cast<u8>(header.e_flags),
            .suffix = (header.e_flags & 0x800) != 0 ? 'a' : '\0',
            .least_driver = version / 10 * 1000 + (version < 110 ? version % 10 * 10 : 0)};
  }
  // The header no longer tells sm_90a from sm_90, but the assembler's command line does.
  const std::string_view note = file.content(".note.nv.tkinfo");
  char* suffix = nullptr;
  std::strtol(after(note, "-arch sm_"), &suffix, 10);
  return {.capability = static_cast<u8>(header.e_flags >> 8),
          .suffix = *suffix == 'a' || *suffix == 'f' ? *suffix : '\0',
          .least_driver = 1000 * std::atoi(after(note, "release "))};
}

void read_kernel_info(std::string_view info, KernelFacts& facts) {
  for_each_record(info, [&](u8 tag, const char* payload) {
    if (tag == k_parameter || tag == k_large_parameter) {
      const u32 ordinal = load<u16>(payload + 4);
      const u64 offset = load<u16>(payload + 6);
      const u32 bits = load<u32>(payload + 8);
      facts.parameters.resize(std::max<std::size_t>(facts.parameters.size(), ordinal + 1));
      facts.parameters[ordinal] = {offset,
                                   offset + (tag == k_parameter ? bits >> 18 : bits & 0xffff)};
    } else if (tag == k_max_threads) {
      facts.max_threads = load<Dim3>(payload).volume();
    }
  });
}

void read_kernels(const ElfFile& file, Cubin& cubin) {
  constexpr std::string_view k_info = ".nv.info.";
  constexpr std::string_view k_shared = ".nv.shared.";
  for (const Elf64_Shdr& section : file.sections()) {
    if (const std::string_view name = file.name_of(section); name.starts_with(k_info)) {
      read_kernel_info(file.content(section),
                       cubin.kernels[std::string(name.substr(k_info.size()))]);
    }
  }
  for (const Elf64_Shdr& section : file.sections()) {
    const std::string_view name = file.name_of(section);
    const auto kernel = name.starts_with(k_shared)
                            ? cubin.kernels.find(name.substr(k_shared.size()))
                            : cubin.kernels.end();
    if (kernel != cubin.kernels.end()) {
      // From 9.0 on, the section also holds the kibibyte that the system keeps.
      const u64 reserved = cubin.target.capability >= 90 ? 1024 : 0;
      kernel->second.static_shared_bytes = std::max(section.sh_size, reserved) - reserved;
    }
  }
  const std::span<const Elf64_Sym> symbols = file.symbols(".symtab");
  const char* names = file.content(".strtab").data();
  for_each_record(file.content(".nv.info"), [&](u8 tag, const char* payload) {
    if (tag == k_registers) {
      cubin.kernels[names + symbols[load<u32>(payload)].st_name].registers = load<u32>(payload + 4);
    }
  });
}

void read_variables(const ElfFile& file, Cubin& cubin) {
  const char* names = file.content(".strtab").data();
  for (const Elf64_Sym& symbol : file.symbols(".symtab")) {
    if (symbol.st_size == 0 || symbol.st_shndx >= file.sections().size()) {
      continue;
    }
    const Elf64_Shdr& home = file.sections()[symbol.st_shndx];
    if (file.name_of(home) == ".nv.global") {
      cubin.variables[names + symbol.st_name].resize(symbol.st_size);
    } else if (file.name_of(home) == ".nv.global.init" || file.name_of(home) == ".nv.constant3") {
      cubin.variables[names + symbol.st_name] =
          file.content(home).substr(symbol.st_value, symbol.st_size);
    }
  }
}

}  // namespace

Cubin read_cubin(const char* image) {
  constexpr int k_cuda_machine = 190;
  const ElfFile file(image);
  require(file.header().e_machine == k_cuda_machine, CUDA_ERROR_INVALID_IMAGE,
          "this ELF file is no cubin");
  Cubin cubin{.target = target_of(file)};
  read_kernels(file, cubin);
  read_variables(file, cubin);
  if (file.header().e_ident[k_ptx_mark_position] == k_ptx_mark) {
    cubin.ptx = image + end_of_tables(file.header());
  } else {
    cubin.ptx = file.content(".nv_debug_ptx_txt");
    std::ranges::replace(cubin.ptx, '\0', '\n');
  }
  return cubin;
}

}  // namespace simulator
