#include "base/elf.hpp"

#include "base/file.hpp"

namespace opkiln::inline base {
namespace {

// Whatever lies past the end reads as zeros, which end every chain.
template <class Item>
Item item_at(std::string_view file, size_t offset) {
  Item item{};
  file.copy(reinterpret_cast<char*>(&item), sizeof item, std::min(offset, file.size()));
  return item;
}

struct Section : Elf64_Shdr {
  std::string_view names;

  std::string name(size_t offset) const {
    const std::string_view rest = names.substr(std::min(offset, names.size()));
    return std::string(rest.substr(0, rest.find('\0')));
  }
};

// All zeros if there is none.
Section find_section(std::string_view file, Elf64_Word type) {
  const auto header = item_at<Elf64_Ehdr>(file.starts_with(ELFMAG) ? file : "", 0);
  const auto section = [&](size_t index) {
    return item_at<Elf64_Shdr>(file, header.e_shoff + index * sizeof(Elf64_Shdr));
  };
  for (size_t index = 0; index < header.e_shnum; ++index) {
    if (const Elf64_Shdr found = section(index); found.sh_type == type &&
                                                 found.sh_offset < file.size() &&
                                                 found.sh_size <= file.size() - found.sh_offset) {
      return {found, file.substr(std::min(section(found.sh_link).sh_offset, file.size()))};
    }
  }
  return {};
}

// Visits items of which each says how far on the next one is. An offset of 0 has none.
template <class Item>
void follow(std::string_view file, size_t offset, Elf64_Word Item::* next, const auto& visit) {
  while (offset != 0) {
    const auto item = item_at<Item>(file, offset);
    visit(item, offset);
    offset = item.*next == 0 ? 0 : offset + item.*next;
  }
}

}  // namespace

bool is_shared_library(const std::string& path) {
  const std::string head = head_of_file(path, sizeof(Elf64_Ehdr));
  return head.starts_with(ELFMAG) && item_at<Elf64_Ehdr>(head, 0).e_type == ET_DYN;
}

Words libraries_needed_by(std::string_view file) {
  Words needed;
  const Section dynamic = find_section(file, SHT_DYNAMIC);
  for (size_t at = 0; at < dynamic.sh_size; at += sizeof(Elf64_Dyn)) {
    if (const auto entry = item_at<Elf64_Dyn>(file, dynamic.sh_offset + at);
        entry.d_tag == DT_NEEDED) {
      needed.push_back(dynamic.name(entry.d_un.d_val));
    }
  }
  const Section versions = find_section(file, SHT_GNU_verneed);
  follow(file, versions.sh_offset, &Elf64_Verneed::vn_next, [&](auto library, size_t at) {
    follow(file, at + library.vn_aux, &Elf64_Vernaux::vna_next, [&](auto version, size_t) {
      needed.push_back(versions.name(library.vn_file) + " " + versions.name(version.vna_name));
    });
  });
  std::ranges::sort(needed);
  return needed;
}

Words versions_defined_by(std::string_view file) {
  Words defined;
  const Section versions = find_section(file, SHT_GNU_verdef);
  follow(file, versions.sh_offset, &Elf64_Verdef::vd_next, [&](auto version, size_t at) {
    defined.push_back(versions.name(item_at<Elf64_Verdaux>(file, at + version.vd_aux).vda_name));
  });
  return defined;
}

void edit_dynamic_symbols(std::string& file,
                          const std::function<void(Elf64_Sym&, const std::string& name)>& edit) {
  const Section table = find_section(file, SHT_DYNSYM);
  for (size_t at = 0; at + sizeof(Elf64_Sym) <= table.sh_size; at += sizeof(Elf64_Sym)) {
    auto& symbol = *reinterpret_cast<Elf64_Sym*>(&file[table.sh_offset + at]);
    edit(symbol, table.name(symbol.st_name));
  }
}

}  // namespace opkiln::inline base
