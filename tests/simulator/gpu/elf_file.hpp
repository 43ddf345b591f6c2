// The sections and symbols of an ELF file that is in memory.
#pragma once

#include <elf.h>

#include <span>

#include "tests/simulator/basics.hpp"

namespace simulator {

class ElfFile {
 public:
  explicit ElfFile(const char* image) : m_image(image) {}

  const Elf64_Ehdr& header() const { return *reinterpret_cast<const Elf64_Ehdr*>(m_image); }

  std::span<const Elf64_Shdr> sections() const {
    return {reinterpret_cast<const Elf64_Shdr*>(m_image + header().e_shoff), header().e_shnum};
  }

  std::string_view name_of(const Elf64_Shdr& section) const {
    return m_image + sections()[header().e_shstrndx].sh_offset + section.sh_name;
  }

  const Elf64_Shdr* find(std::string_view name) const {
    for (const Elf64_Shdr& section : sections()) {
      if (name_of(section) == name) {
        return &section;
      }
    }
    return nullptr;
  }

  // Empty for a section that is not there.
  std::string_view content(std::string_view name) const {
    const Elf64_Shdr* section = find(name);
    return section != nullptr ? content(*section) : std::string_view();
  }

  std::string_view content(const Elf64_Shdr& section) const {
    return {m_image + section.sh_offset, section.sh_size};
  }

  std::span<const Elf64_Sym> symbols(std::string_view table) const {
    const std::string_view bytes = content(table);
    return {reinterpret_cast<const Elf64_Sym*>(bytes.data()), bytes.size() / sizeof(Elf64_Sym)};
  }

 private:
  const char* m_image;
};

}  // namespace simulator
