#include "base/elf.hpp"

#include <set>

#include "base/error.hpp"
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

std::vector<Elf64_Shdr> section_headers(std::string_view file) {
  const auto header = item_at<Elf64_Ehdr>(file.starts_with(ELFMAG) ? file : "", 0);
  std::vector<Elf64_Shdr> sections;
  for (size_t index = 0; index < header.e_shnum; ++index) {
    sections.push_back(item_at<Elf64_Shdr>(file, header.e_shoff + index * sizeof(Elf64_Shdr)));
  }
  return sections;
}

bool lies_within(std::string_view file, size_t offset, size_t size) {
  return offset <= file.size() && size <= file.size() - offset;
}

// Empty if it lies outside the file.
std::string_view contents(std::string_view file, const Elf64_Shdr& section) {
  return lies_within(file, section.sh_offset, section.sh_size)
             ? file.substr(section.sh_offset, section.sh_size)
             : "";
}

// All zeros if there is none.
Section find_section(std::string_view file, Elf64_Word type) {
  const std::vector<Elf64_Shdr> sections = section_headers(file);
  for (const Elf64_Shdr& found : sections) {
    if (found.sh_type == type && !contents(file, found).empty() &&
        found.sh_link < sections.size()) {
      return {found, contents(file, sections[found.sh_link])};
    }
  }
  return {};
}

// The entries of a table, each with its offset in the file.
template <class Item>
std::vector<std::pair<size_t, Item>> entries_of(std::string_view file, const Section& table) {
  std::vector<std::pair<size_t, Item>> entries;
  for (size_t at = 0; at + sizeof(Item) <= table.sh_size; at += sizeof(Item)) {
    entries.emplace_back(table.sh_offset + at, item_at<Item>(file, table.sh_offset + at));
  }
  return entries;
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

void each_needed_version(std::string_view file, const Section& versions, const auto& visit) {
  follow(file, versions.sh_offset, &Elf64_Verneed::vn_next, [&](auto library, size_t at) {
    follow(file, at + library.vn_aux, &Elf64_Vernaux::vna_next,
           [&](auto version, size_t) { visit(library.vn_file, version.vna_name); });
  });
}

void each_defined_version(std::string_view file, const Section& versions, const auto& visit) {
  follow(file, versions.sh_offset, &Elf64_Verdef::vd_next, [&](auto version, size_t at) {
    visit(item_at<Elf64_Verdaux>(file, at + version.vd_aux).vda_name);
  });
}

// Where each dynamic string but the run path starts. Linkers let strings share their tails.
std::set<size_t> other_strings(std::string_view file) {
  constexpr Elf64_Sxword k_tags[] = {DT_NEEDED, DT_SONAME, DT_AUXILIARY, DT_FILTER,
                                     DT_AUDIT,  DT_CONFIG, DT_DEPAUDIT};
  std::set<size_t> starts;
  const auto add = [&](auto... offsets) { starts.insert({size_t{offsets}...}); };
  for (const auto& [at, entry] : entries_of<Elf64_Dyn>(file, find_section(file, SHT_DYNAMIC))) {
    if (std::ranges::count(k_tags, entry.d_tag) != 0) {
      add(entry.d_un.d_val);
    }
  }
  for (const auto& [at, symbol] : entries_of<Elf64_Sym>(file, find_section(file, SHT_DYNSYM))) {
    add(symbol.st_name);
  }
  each_needed_version(file, find_section(file, SHT_GNU_verneed), add);
  each_defined_version(file, find_section(file, SHT_GNU_verdef), add);
  return starts;
}

// How many bytes from `start` on, with the final null, belong to that string alone.
size_t unshared_size(const Section& dynamic, size_t start, const std::set<size_t>& others) {
  const auto next = others.lower_bound(start);
  const size_t before = next == others.begin() ? start : *std::prev(next);
  if (start >= dynamic.names.size() ||
      (before < start && before + dynamic.name(before).size() >= start)) {
    return 0;
  }
  return std::min(dynamic.name(start).size() + 1,
                  (next == others.end() ? dynamic.names.size() : *next) - start);
}

}  // namespace

bool is_shared_library(const std::string& path) {
  const std::string head = head_of_file(path, sizeof(Elf64_Ehdr));
  return head.starts_with(ELFMAG) && item_at<Elf64_Ehdr>(head, 0).e_type == ET_DYN;
}

bool is_on_library_path(const std::string& name, const Words& folders) {
  if (name.starts_with('/')) {
    return is_present(name);
  }
  // The cache is a table and then plain strings.
  return std::ranges::any_of(folders,
                             [&](auto& folder) { return is_present(folder + "/" + name); }) ||
         contains(head_of_file("/etc/ld.so.cache", 4 << 20), "/" + name + '\0');
}

bool is_sound_elf(std::string_view file) {
  const auto header = item_at<Elf64_Ehdr>(file, 0);
  const auto is_whole = [&](const Elf64_Shdr& section) {
    return section.sh_type == SHT_NOBITS || lies_within(file, section.sh_offset, section.sh_size);
  };
  return file.size() >= sizeof header && file.starts_with(ELFMAG) &&
         header.e_ident[EI_CLASS] == ELFCLASS64 && header.e_ident[EI_DATA] == ELFDATA2LSB &&
         lies_within(file, header.e_shoff, header.e_shnum * sizeof(Elf64_Shdr)) &&
         std::ranges::all_of(section_headers(file), is_whole);
}

std::string_view section_named(std::string_view file, std::string_view name) {
  const std::vector<Elf64_Shdr> sections = section_headers(file);
  const size_t names = item_at<Elf64_Ehdr>(file, 0).e_shstrndx;
  const Section table{{}, names < sections.size() ? contents(file, sections[names]) : ""};
  const auto found =
      std::ranges::find(sections, name, [&](auto& section) { return table.name(section.sh_name); });
  return found == sections.end() ? "" : contents(file, *found);
}

Words dynamic_strings(std::string_view file, Elf64_Sxword tag) {
  Words strings;
  const Section dynamic = find_section(file, SHT_DYNAMIC);
  for (const auto& [at, entry] : entries_of<Elf64_Dyn>(file, dynamic)) {
    if (entry.d_tag == tag) {
      strings.push_back(dynamic.name(entry.d_un.d_val));
    }
  }
  return strings;
}

Words libraries_needed_by(std::string_view file) {
  Words needed = dynamic_strings(file, DT_NEEDED);
  const Section versions = find_section(file, SHT_GNU_verneed);
  each_needed_version(file, versions, [&](size_t library, size_t version) {
    needed.push_back(versions.name(library) + " " + versions.name(version));
  });
  std::ranges::sort(needed);
  return needed;
}

int glibc_needed(const Words& libraries) {
  int newest = 0;
  for (const std::string& library : libraries) {
    if (const std::string minor = rest_of_line(library, " GLIBC_2."); !minor.empty()) {
      newest = std::max(newest, 2000 + std::atoi(minor.c_str()));
    } else if (library.ends_with(" GLIBC_ABI_DT_RELR")) {
      newest = std::max(newest, 2036);
    }
  }
  return newest;
}

Words versions_defined_by(std::string_view file) {
  Words defined;
  const Section versions = find_section(file, SHT_GNU_verdef);
  each_defined_version(file, versions,
                       [&](size_t name) { defined.push_back(versions.name(name)); });
  return defined;
}

void read_symbols(std::string_view file, const SymbolVisitor& read) {
  const Section table = find_section(file, SHT_SYMTAB);
  for (auto& [at, symbol] : entries_of<Elf64_Sym>(file, table)) {
    read(symbol, table.name(symbol.st_name));
  }
}

void read_dynamic_symbols(std::string_view file, const SymbolVisitor& read) {
  const Section table = find_section(file, SHT_DYNSYM);
  for (auto& [at, symbol] : entries_of<Elf64_Sym>(file, table)) {
    read(symbol, table.name(symbol.st_name));
  }
}

Words symbols_in_section(std::string_view file, std::string_view name) {
  const std::vector<Elf64_Shdr> sections = section_headers(file);
  const size_t names_index = item_at<Elf64_Ehdr>(file, 0).e_shstrndx;
  const Section names{{},
                      names_index < sections.size() ? contents(file, sections[names_index]) : ""};
  const Section table = find_section(file, SHT_SYMTAB);
  Words found;
  for (size_t at = 0; at + sizeof(Elf64_Sym) <= table.sh_size; at += sizeof(Elf64_Sym)) {
    const auto symbol = item_at<Elf64_Sym>(file, table.sh_offset + at);
    if (symbol.st_size > 0 && symbol.st_shndx < sections.size() &&
        names.name(sections[symbol.st_shndx].sh_name) == name) {
      found.push_back(table.name(symbol.st_name));
    }
  }
  return found;
}

void edit_dynamic_symbols(std::string& file, const SymbolVisitor& edit) {
  const Section table = find_section(file, SHT_DYNSYM);
  for (auto& [at, symbol] : entries_of<Elf64_Sym>(file, table)) {
    edit(symbol, table.name(symbol.st_name));
    std::memcpy(&file[at], &symbol, sizeof symbol);
  }
}

std::map<size_t, std::string> run_path_patches(std::string_view file, const std::string& run_path) {
  const Section dynamic = find_section(file, SHT_DYNAMIC);
  const std::set<size_t> others = other_strings(file);
  std::map<size_t, std::string> patches;
  std::string remaining;  // The table without the run path's entries.
  bool has_room = true;
  bool has_run_path = false;
  for (const auto& [at, entry] : entries_of<Elf64_Dyn>(file, dynamic)) {
    if (entry.d_tag != DT_RUNPATH && entry.d_tag != DT_RPATH) {
      remaining += file.substr(at, sizeof entry);
      continue;
    }
    has_run_path = true;
    if (const size_t start = entry.d_un.d_val; dynamic.name(start) != run_path) {
      const size_t room = unshared_size(dynamic, start, others);
      has_room = has_room && run_path.size() < room;
      std::string& text = patches[dynamic.names.data() - file.data() + start] = run_path;
      text.resize(room);
    }
  }
  if (run_path.empty()) {
    remaining.resize(dynamic.sh_size);
    patches[dynamic.sh_offset] = remaining;
  } else if (!has_run_path || !has_room) {
    throw Error(ErrorKind::value, fmt::format("it has no room for the run path {}", run_path));
  }
  return patches;
}

}  // namespace opkiln::inline base
