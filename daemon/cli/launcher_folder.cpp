#include "daemon/cli/launcher_folder.hpp"

#include <filesystem>

#include "base/file.hpp"
#include "base/file_stamps.hpp"
#include "cache/digest.hpp"
#include "client/protocol/folders.hpp"
#include "client/protocol/installation.hpp"
#include "client/protocol/launchers.hpp"
#include "daemon/toolchain/cuda/locations.hpp"
#include "daemon/toolchain/cuda/toolkits.hpp"

namespace opkiln::daemon {
namespace {

namespace fs = std::filesystem;

using Links = std::map<std::string, std::string>;  // Each one's path in the folder, and its target.

Words names_in(const std::string& folder) { return transformed(paths_in(folder), name_of); }

// As "g++-12" or "x86_64-linux-gnu-gcc", but not "gcc-ar".
bool is_compiler_name(std::string name) {
  if (const size_t dash = name.find_last_not_of("0123456789."); dash + 1 < name.size()) {
    name.erase(name[dash] == '-' ? dash : name.size());
  }
  const Words drivers{"cc", "c++", "gcc", "g++", "clang", "clang++"};
  return std::ranges::count(drivers, name.substr(name.rfind('-') + 1)) > 0 &&
         !name.starts_with("opkiln");
}

void add_toolkit_links(Links& links, const std::string& nvcc, const std::string& launcher) {
  const std::string home = parent_of(parent_of(nvcc));
  for (const std::string folder : {"", "bin/"}) {
    for (const std::string& name : names_in(home + "/" + folder)) {
      links[folder + name] = fmt::format("{}/{}{}", home, folder, name);
    }
  }
  links.erase("bin");
  links["bin/nvcc"] = links["compilers/nvcc"] = launcher;
  links["real/nvcc"] = nvcc;
}

// It appears whole, and is never changed.
bool make_links(const std::string& folder, const Links& links) try {
  if (!fs::exists(folder)) {
    const fs::path draft = folder + "." + unique_token();
    for (const auto& [path, target] : links) {
      fs::create_directories((draft / path).parent_path());
      fs::create_symlink(target, draft / path);
    }
    std::error_code lost_the_race;
    fs::rename(draft, folder, lost_the_race);
    fs::remove_all(draft);
  }
  return fs::exists(folder);
} catch (const fs::filesystem_error&) {
  return false;
}

// Builds put these paths as they are into shell commands, Makefiles and nvcc's lists.
bool needs_no_quotes(const std::string& path) {
  return std::ranges::all_of(path, [](unsigned char c) {
    return c >= 0x80 || std::isalnum(c) ||
           std::string_view("+-./@_").find(static_cast<char>(c)) != std::string::npos;
  });
}

// The home folder is best, since a job's other nodes may see it too. The GPUs are part of the name
// because ninja compiles again only when a command changes.
std::string folder_of_links(const client::Caller& caller, const Links& links) {
  const std::string gpus = variable(caller.environment, client::k_gpus_variable).value_or("");
  const std::string name = cache::Digest::of(pack(links) + gpus).hex().substr(0, 16);
  const std::string toolkits = toolkits_dir(caller);
  const std::string data = toolkits.substr(0, toolkits.rfind("/opkiln/"));
  for (const std::string& parent : {data, client::runtime_dir(caller)}) {
    const std::string folder = fmt::format("{}{}{}", parent, client::k_launcher_folders, name);
    if (!parent.empty() && needs_no_quotes(folder) && make_links(folder, links)) {
      return folder;
    }
  }
  return "";
}

}  // namespace

Environment with_launchers(const client::Caller& caller) {
  const std::string launcher = client::installation().launcher();
  const std::string search = program_path(caller.environment);
  Links links;
  for (const std::string& folder : split(search, ":")) {
    for (const std::string& name : names_in(folder)) {
      if (is_compiler_name(name) && !caller.program(name).empty()) {
        links["compilers/" + name] = launcher;
      }
    }
  }
  Environment redirected;  // To what follows the folder's path.
  for (const char* name : {"CC", "CXX"}) {
    const std::string value = variable(caller.environment, name).value_or("");
    const std::string first = value.substr(0, value.find(' '));
    const std::string link = name_of(first);
    if (first.starts_with('/') && is_compiler_name(link) && file_stamp(first) &&
        links.try_emplace("real/" + link, first).first->second == first) {
      links["named/" + link] = launcher;
      redirected[name] = "/named/" + link + value.substr(first.size());
    }
  }
  if (const auto toolkit = toolkit_for_builds(caller);
      toolkit && toolkit->nvcc.path.ends_with("/bin/nvcc")) {
    add_toolkit_links(links, toolkit->nvcc.path, launcher);
    redirected["CUDA_HOME"] = "";
  }
  Environment environment = caller.environment;
  environment[client::k_run_variable] = unique_token();
  const std::string folder = links.empty() ? "" : folder_of_links(caller, links);
  if (folder.empty()) {
    return environment;
  }
  for (const auto& [name, rest] : redirected) {
    if (const auto earlier = variable(environment, name)) {
      environment[std::string(client::k_earlier_prefix) + name] = *earlier;
    }
    environment[name] = folder + rest;
  }
  environment["PATH"] = folder + "/compilers:" + search;
  // In front of the launcher, these would take it for the compiler, and miss its fixes.
  environment["CCACHE_DISABLE"] = environment["TORCH_NO_COMPILER_WRAPPER"] = "1";
  return environment;
}

}  // namespace opkiln::daemon
