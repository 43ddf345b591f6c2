#pragma once

#include <elf.h>

namespace simulator {

// A cubin whose last byte of identification is this mark has its PTX after its last table.
constexpr int k_ptx_mark_position = EI_NIDENT - 1;
constexpr unsigned char k_ptx_mark = 'P';

inline unsigned long end_of_tables(const Elf64_Ehdr& header) {
  const unsigned long programs = header.e_phoff + header.e_phnum * sizeof(Elf64_Phdr);
  const unsigned long sections = header.e_shoff + header.e_shnum * sizeof(Elf64_Shdr);
  return programs > sections ? programs : sections;
}

}  // namespace simulator
