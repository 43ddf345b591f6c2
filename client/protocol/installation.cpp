#include "client/protocol/installation.hpp"

#include <dlfcn.h>
#include <link.h>

#include <filesystem>

#include "base/error.hpp"

namespace opkiln::client {
namespace {

std::filesystem::path own_file() {
  Dl_info info{};
  link_map* module = nullptr;
  dladdr1(reinterpret_cast<void*>(&own_file), &info, reinterpret_cast<void**>(&module),
          RTLD_DL_LINKMAP);
  const bool is_program = module == nullptr || module->l_name[0] == '\0';
  std::error_code reported_later;
  return std::filesystem::canonical(is_program ? "/proc/self/exe" : module->l_name, reported_later);
}

// Resolved while loading, since a library's name may be relative and the process may chdir.
const std::filesystem::path g_own_file = own_file();

Installation find_installation() {
  for (auto folder = g_own_file.parent_path(); folder.has_relative_path();
       folder = folder.parent_path()) {
    Installation candidate{folder};
    if (std::filesystem::exists(candidate.built_in_ops())) {
      return candidate;
    }
  }
  fail("no share/opkiln folder was found above {}. Reinstall opkiln.", g_own_file.string());
}

}  // namespace

const Installation& installation() {
  static const Installation found = find_installation();
  return found;
}

}  // namespace opkiln::client
