#include "daemon/toolchain/cuda/link_folder.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <filesystem>

#include "base/file.hpp"
#include "cache/digest.hpp"
#include "client/protocol/folders.hpp"
#include "daemon/toolchain/cuda/locations.hpp"

namespace opkiln::daemon {
namespace {

constexpr size_t k_longest_script_line = 127;  // Before Linux 5.1.

// False where it could not run, as on a disk that is mounted noexec.
bool make_script(const std::string& path, const std::string& interpreter) {
  const std::string line = "#!" + interpreter + "\n";
  File(path, O_WRONLY | O_CREAT | O_EXCL, 0777).write(line);
  if (line.size() <= k_longest_script_line && access(path.c_str(), X_OK) == 0) {
    return true;
  }
  std::filesystem::remove(path);
  return false;
}

bool make_links(const std::string& folder, const Links& links) try {
  namespace fs = std::filesystem;
  if (!fs::exists(folder)) {
    const fs::path draft = folder + "." + unique_token();
    for (const auto& [path, target] : links) {
      fs::create_directories((draft / path).parent_path());
      if (!target.starts_with("#!")) {
        fs::create_symlink(target, draft / path);
      } else if (!make_script(draft / path, folder + "/" + target.substr(2))) {
        fs::create_symlink(links.at(target.substr(2)), draft / path);
      }
    }
    std::error_code lost_the_race;
    fs::rename(draft, folder, lost_the_race);
    fs::remove_all(draft);
  }
  return fs::exists(folder);
} catch (const std::runtime_error&) {
  return false;
}

// Builds put these paths as they are into shell commands, Makefiles and nvcc's lists.
bool needs_no_quotes(const std::string& path) {
  return std::ranges::all_of(path, [](unsigned char c) {
    return c >= 0x80 || std::isalnum(c) ||
           std::string_view("+-./@_").find(static_cast<char>(c)) != std::string::npos;
  });
}

}  // namespace

// The home folder is best, since a job's other nodes may see it too.
std::string folder_of_links(const client::Caller& caller, std::string_view kind, const Links& links,
                            const std::string& variant) {
  const std::string name = cache::Digest::of(pack(links) + variant).hex().substr(0, 16);
  const std::string toolkits = toolkits_dir(caller);
  const std::string data = toolkits.substr(0, toolkits.rfind("/opkiln/"));
  for (const std::string& parent : {data, client::runtime_dir(caller)}) {
    const std::string folder = fmt::format("{}{}{}", parent, kind, name);
    if (!parent.empty() && needs_no_quotes(folder) && make_links(folder, links)) {
      return folder;
    }
  }
  return "";
}

}  // namespace opkiln::daemon
