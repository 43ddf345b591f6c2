#include "daemon/recipes/command/folders.hpp"

#include <charconv>

#include "base/file.hpp"
#include "base/file_stamps.hpp"
#include "client/protocol/launchers.hpp"
#include "daemon/toolchain/cuda/toolkits.hpp"

namespace opkiln::daemon {
namespace {

constexpr std::string_view k_number_start = "<folder ";
constexpr std::string_view k_number_end = ">/";

// An unpacked sdist, a clone that pip or uv has made, or any project that `opkiln install` builds.
// Projects hold others, as submodules, so the outermost counts.
std::string package_around(const std::string& path, bool is_installing) {
  const bool is_installers = is_installing || contains(path, "/pip-req-build-") ||
                             contains(path, "/pip-install-") || contains(path, "/pip-wheel-") ||
                             contains(path, "/git-v0/checkouts/");
  std::string package;
  for (std::string folder = path; folder.size() > 1; folder = parent_of(folder)) {
    const auto has = [&](const char* name) { return file_stamp(folder + "/" + name).has_value(); };
    if (has("PKG-INFO")) {
      return folder;
    }
    package = is_installers && (has("setup.py") || has("pyproject.toml")) ? folder : package;
  }
  return package;
}

// A flag cannot carry these to the compiler.
bool can_be_mapped(const std::string& folder, Dialect dialect) {
  return folder.find_first_of(dialect == Dialect::nvcc ? "=, \t\n'\"\\$`&;|<>()*?" : "=") ==
         std::string::npos;
}

}  // namespace

CommandFolders::CommandFolders(const CommandLine& line, const client::Caller& caller,
                               const Roots& roots, const Toolchain& toolchain)
    : m_package(package_around(parent_of(absolute(line.source, caller.directory)),
                               caller.environment.contains(client::k_journal_variable))) {
  // A compiler's own headers are under its prefix.
  add(parent_of(parent_of(real_path(toolchain.command[0]))));
  add(toolchain.cuda ? toolkit_home(toolchain.cuda->toolchain) : "");
  if (!m_package.empty()) {
    // An environment may lie within a project.
    const auto outside = [&](const std::string& folder) {
      const bool is_within = (folder + "/").starts_with(m_package + "/");
      return is_within && !contains(folder, "/site-packages/") ? "" : folder;
    };
    // Of several maps that fit a path, compilers take the last.
    for (const Root& root : roots) {
      add_mapped(outside(root.path), "", line.dialect);
    }
    add_mapped(outside(caller.directory), "build", line.dialect);
    add_mapped(m_package, ".", line.dialect);
  }
  std::ranges::sort(m_aliases, std::greater());  // So that the nearest comes first.
}

void CommandFolders::add(const std::string& folder) {
  for (const std::string& alias : {folder, real_path(folder)}) {
    if (alias.size() > 1) {
      m_aliases.emplace_back(alias + "/", m_folders.size());
    }
  }
  m_folders.push_back(folder + "/");
}

void CommandFolders::add_mapped(const std::string& folder, const std::string& replacement,
                                Dialect dialect) {
  const bool is_mapped = folder.size() > 1 && can_be_mapped(folder, dialect);
  add(is_mapped ? folder : "");
  if (is_mapped) {
    m_prefix_maps.push_back(fmt::format("{}-ffile-prefix-map={}{}={}",
                                        dialect == Dialect::nvcc ? "-Xcompiler=" : "", folder,
                                        replacement.empty() ? "/" : "", replacement));
  }
}

// Only from the first slash of a word, since "/usr/" may also be in the middle of a path.
std::string CommandFolders::numbered(std::string_view text) const {
  std::string portable;
  while (!text.empty()) {
    const size_t start = std::min(text.find('/'), text.size());
    portable += text.substr(0, start);
    text.remove_prefix(start);
    const auto alias =
        std::ranges::find_if(m_aliases, [&](auto& each) { return text.starts_with(each.first); });
    if (alias != m_aliases.end()) {
      portable += fmt::format("{}{}{}", k_number_start, alias->second, k_number_end);
      text.remove_prefix(alias->first.size());
    }
    const size_t end = std::min(text.find_first_of("\n :'\""), text.size());
    portable += text.substr(0, end);
    text.remove_prefix(end);
  }
  return portable;
}

std::string CommandFolders::restored(std::string_view text) const {
  std::string whole;
  for (size_t at = 0; (at = text.find(k_number_start)) != std::string::npos;) {
    size_t number = m_folders.size();
    const char* digits = text.data() + at + k_number_start.size();
    const std::string_view rest(std::from_chars(digits, text.end(), number).ptr, text.end());
    const bool is_ours = number < m_folders.size() && rest.starts_with(k_number_end);
    whole.append(text.substr(0, at)).append(is_ours ? m_folders[number] : k_number_start);
    text = is_ours ? rest.substr(k_number_end.size()) : std::string_view(digits, text.end());
  }
  return whole.append(text);
}

}  // namespace opkiln::daemon
