// What the dynamic loader reads in a 64-bit ELF file. Anything else has none of these.
#pragma once

#include <elf.h>

#include <functional>

#include "base/text.hpp"

namespace opkiln::inline base {

bool is_shared_library(const std::string& path);

// Whether the loader would find a library of that name in one of `folders`, or in its cache.
bool is_on_library_path(const std::string& name, const Words& folders);

// Whether it is a 64-bit ELF file that is not cut short.
bool is_sound_elf(std::string_view file);

// Empty if there is none.
std::string_view section_named(std::string_view file, std::string_view name);

// Those that have a size.
Words symbols_in_section(std::string_view file, std::string_view name);

// The texts of the dynamic section's entries with that tag, such as DT_NEEDED, in order.
Words dynamic_strings(std::string_view file, Elf64_Sxword tag);

// Sorted: each library, as "libm.so.6", and each of their versions, as "libm.so.6 GLIBC_2.29".
Words libraries_needed_by(std::string_view file);

// The newest glibc among what libraries_needed_by gave: 2029 for 2.29, and 0 if there is none.
int glibc_needed(const Words& libraries);

// Such as "GLIBCXX_3.4.30".
Words versions_defined_by(std::string_view file);

using SymbolVisitor = std::function<void(Elf64_Sym&, const std::string& name)>;

void read_symbols(std::string_view file, const SymbolVisitor& read);  // An object's.
void read_dynamic_symbols(std::string_view file, const SymbolVisitor& read);
void edit_dynamic_symbols(std::string& file, const SymbolVisitor& edit);

// The bytes to write, by offset, so that DT_RUNPATH and DT_RPATH become `run_path` and the old text
// is blank. An empty one drops them. Throws Error of the kind `value` if there is no room.
std::map<size_t, std::string> run_path_patches(std::string_view file, const std::string& run_path);

}  // namespace opkiln::inline base
