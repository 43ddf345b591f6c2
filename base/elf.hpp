// What the dynamic loader reads in a 64-bit ELF file. Anything else has none of these.
#pragma once

#include <elf.h>

#include <functional>

#include "base/text.hpp"

namespace opkiln::inline base {

bool is_shared_library(const std::string& path);

// Sorted: each library, as "libm.so.6", and each of their versions, as "libm.so.6 GLIBC_2.29".
Words libraries_needed_by(std::string_view file);

// Such as "GLIBCXX_3.4.30".
Words versions_defined_by(std::string_view file);

void edit_dynamic_symbols(std::string& file,
                          const std::function<void(Elf64_Sym&, const std::string& name)>& edit);

}  // namespace opkiln::inline base
