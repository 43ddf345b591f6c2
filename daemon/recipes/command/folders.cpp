#include "daemon/recipes/command/folders.hpp"

#include <charconv>
#include <ranges>
#include <set>

#include "base/file.hpp"
#include "daemon/toolchain/cuda/toolkits.hpp"

namespace opkiln::daemon {
namespace {

constexpr std::string_view k_number_start = "<folder ";
constexpr std::string_view k_number_end = ">/";

bool is_within(const std::string& path, const std::string& folder) {
  return !folder.empty() && (path + "/").starts_with(folder + "/");
}

bool is_within_any(const std::string& path, const Words& folders) {
  return std::ranges::any_of(folders, [&](auto& folder) { return is_within(path, folder); });
}

// These are the same on every machine.
bool is_system_folder(const std::string& folder) {
  return folder == "/usr" ||
         is_within_any(folder, {"/usr/include", "/usr/lib", "/usr/lib64", "/usr/local/include"});
}

// A map ends at its first equals sign, and nvcc hands it to a shell.
bool can_be_mapped(const std::string& folder, Dialect dialect) {
  return folder.find_first_of(dialect == Dialect::nvcc ? "=,\n\"\\$`" : "=") == folder.npos;
}

// A whole folder is mapped without its slash, since the working directory has none.
std::string prefix_map(const std::string& prefix, const std::string& replacement, Dialect dialect) {
  const std::string map = fmt::format(
      "-ffile-prefix-map={}={}", replacement.empty() ? prefix : parent_of(prefix), replacement);
  return dialect == Dialect::gnu
             ? map
             : "-Xcompiler=" + (quote_words({map}) == map ? map : '"' + map + '"');
}

}  // namespace

CommandFolders::CommandFolders(const CompileUnit& unit, const std::optional<Package>& package)
    : m_dialect(unit.set.options.dialect) {
  const Toolchain& toolchain = unit.toolchain;
  const bool is_relocated = package && !package->is_editable;
  const auto add_of_toolchain = [&](const std::string& folder, const char* replacement) {
    add(folder, is_relocated && !is_system_folder(folder) ? std::optional<std::string>(replacement)
                                                          : std::nullopt);
  };
  add_of_toolchain(parent_of(parent_of(real_path(toolchain.command[0]))), "compiler");
  add_of_toolchain(toolchain.cuda ? toolkit_home(toolchain.cuda->toolchain) : "", "cuda");
  if (package) {
    // It is within the package by one route, and a temporary folder by another.
    const Words own{package->root, real_path(package->root)};
    const bool holds_sources =
        is_within_any(unit.directory, own) &&
        (is_within(parent_of(real_path(unit.source_path())), unit.directory) || !is_relocated ||
         unit.directory == own[1]);
    const std::string build = holds_sources ? "" : unit.directory;
    add(build, "build");
    if (is_relocated) {
      add(package->root, ".");
      for (const Root& root : unit.set.roots) {
        // An environment may lie within a project.
        const bool is_own =
            is_within_any(root.path, own + Words{build}) && !contains(root.path, "/site-packages/");
        add(is_own ? "" : root.path, "");
      }
      for (const Root& root : toolchain.roots) {
        add_of_toolchain(root.path, "");
      }
    }
  }
  sort_aliases();
}

// The toolchain's come last, so that a node with none has the same numbers for the rest.
CommandFolders::CommandFolders(const CompileUnit& unit, const std::string& site)
    : m_dialect(unit.set.options.dialect) {
  add(trimmed_end(site, "/"), "");
  for (const Root& root : unit.all_roots()) {
    add(is_system_folder(root.path) ? "" : root.path, "");
  }
  sort_aliases();
}

void CommandFolders::sort_aliases() {
  std::ranges::sort(m_aliases, std::greater(),
                    [](auto& it) { return std::pair(it.prefix.size(), it.number); });
}

void CommandFolders::add(const std::string& folder, std::optional<std::string> replacement) {
  for (const std::string& path : std::set{folder, real_path(folder)}) {
    if (path.size() > 1) {
      m_aliases.push_back({path + "/", m_folders.size(),
                           can_be_mapped(path, m_dialect) ? replacement : std::nullopt});
    }
  }
  m_folders.push_back(folder + "/");
}

const CommandFolders::Alias* CommandFolders::nearest_alias(std::string_view path) const {
  const auto alias =
      std::ranges::find_if(m_aliases, [&](auto& each) { return path.starts_with(each.prefix); });
  return alias == m_aliases.end() ? nullptr : &*alias;
}

// Of several maps that fit a path, compilers take the last.
Words CommandFolders::prefix_maps(const std::string& scratch) const {
  Words maps;
  for (const Alias& alias : std::views::reverse(m_aliases)) {
    if (alias.replacement) {
      maps.push_back(prefix_map(alias.prefix, *alias.replacement, m_dialect));
    }
  }
  if (!maps.empty() && m_dialect == Dialect::nvcc && can_be_mapped(scratch, m_dialect)) {
    maps.push_back(prefix_map(scratch + "/", "", m_dialect));
  }
  return maps;
}

std::string CommandFolders::keyed(const std::string& path) const {
  const std::string folder = path + "/";
  const Alias* alias = nearest_alias(folder);
  return alias && (alias->replacement || alias->prefix == "/usr/")
             ? fmt::format("{}{}{}{}", k_number_start, alias->number, k_number_end,
                           folder.substr(alias->prefix.size()))
             : folder;
}

// Only from the first slash of a word, since "/usr/" may also be in the middle of a path.
std::string CommandFolders::numbered(std::string_view text) const {
  std::string portable;
  while (!text.empty()) {
    const size_t start = std::min(text.find('/'), text.size());
    portable += text.substr(0, start);
    text.remove_prefix(start);
    if (const Alias* alias = nearest_alias(text)) {
      portable += fmt::format("{}{}{}", k_number_start, alias->number, k_number_end);
      text.remove_prefix(alias->prefix.size());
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

Words folders_outside(const Package& package, const CompileUnit& unit, std::string_view inputs) {
  const Roots roots = unit.all_roots();
  std::set<std::string> spelled{parent_of(unit.source_path())};
  for (const Input& input : decode_inputs(inputs)) {
    if (input.state == Input::file) {
      spelled.insert(parent_of(input.place.path(roots)));
    }
  }
  Words known = transformed(unit.toolchain.roots, [](auto& root) { return real_path(root.path); });
  known.push_back(real_path(package.root));
  std::set<std::string> outside;
  std::ranges::transform(spelled, std::inserter(outside, outside.end()), real_path);
  std::erase_if(outside, [&](auto& path) { return path.empty() || is_within_any(path, known); });
  return {outside.begin(), outside.end()};
}

}  // namespace opkiln::daemon
