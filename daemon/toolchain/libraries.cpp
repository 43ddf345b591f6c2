#include "daemon/toolchain/libraries.hpp"

#include <set>

#include "base/elf.hpp"
#include "base/file_stamps.hpp"
#include "client/protocol/limits.hpp"

namespace opkiln::daemon {
namespace {

// In the order that the linker tries them.
Words file_names_of(const std::string& library) {
  return library.starts_with('/')   ? Words{name_of(library)}
         : library.starts_with(':') ? Words{library.substr(1)}
                                    : Words{"lib" + library + ".so", "lib" + library + ".a"};
}

// Such an archive holds only its members' paths, in the table of long names.
Words members_if_thin(const std::string& archive) {
  const std::string bytes =
      head_of_file(archive, 8) == "!<thin>\n" ? client::read_output(archive) : "";
  const size_t table = bytes.find("//              ");
  constexpr size_t k_size_field = 48;
  constexpr size_t k_member_header = 60;
  if (table == bytes.npos || table + k_member_header > bytes.size()) {
    return {};
  }
  Words members =
      split(bytes.substr(table + k_member_header, std::atol(&bytes[table + k_size_field])), "\n");
  std::ranges::for_each(members, [&](auto& name) { name = absolute(name, parent_of(archive)); });
  return members;
}

}  // namespace

std::string find_library(const std::string& library, const Words& folders) {
  if (library.starts_with('/')) {
    return library;
  }
  for (const std::string& folder : folders) {
    for (const std::string& name : file_names_of(library)) {
      if (std::string path = folder + "/" + name; file_stamp(path)) {
        return absolute(path, "/");
      }
    }
  }
  return "";
}

Words user_library_dirs(const CompileOptions& options, const client::Caller& caller) {
  const Words listed = split(variable(caller.environment, "LIBRARY_PATH").value_or(""), ":");
  return options.library_dirs +
         transformed(listed, [&](auto& folder) { return absolute(folder, caller.directory); });
}

bool is_shared(const std::string& path) {
  return path.substr(0, path.find_last_not_of("0123456789.") + 1).ends_with(".so");
}

Roots link_roots(const CompileOptions& options, const Words& toolchain_dirs) {
  Roots roots;
  for (const std::string& folder : options.library_dirs + options.linker_dirs) {
    roots.push_back({folder, Root::include});
  }
  for (const std::string& path : options.libraries + options.named_files) {
    if (path.starts_with('/')) {
      roots.push_back({parent_of(path), Root::source});
    }
  }
  for (const std::string& folder : toolchain_dirs + Words(toolchain_dirs.empty() ? 0 : 1, "/")) {
    roots.push_back({folder, Root::toolchain});
  }
  return roots;
}

// Each is also the target of an empty rule, on a line of its own. Only LLD escapes blanks.
Words parse_link_depfile(std::string_view text, const std::string& directory) {
  Words paths;
  for (std::string line : split(text, "\n")) {
    if (line.ends_with(':')) {
      line.pop_back();
      for (const auto& [escaped, plain] : {std::pair("\\ ", " "), {"\\#", "#"}, {"$$", "$"}}) {
        if (!file_stamp(absolute(line, directory))) {
          replace_all(line, escaped, plain);
        }
      }
      paths.push_back(absolute(line, directory));
    }
  }
  return paths;
}

Words named_library_files(const CompileOptions& options, const Roots& roots) {
  Words folders;
  for (const Root& root : roots) {
    append(folders, Words(root.role == Root::source ? 0 : 1, root.path));
  }
  Words paths;
  for (const std::string& library : options.libraries + options.linker_libraries) {
    for (const std::string& name : {library, ":lib" + library + ".a"}) {
      paths.push_back(find_library(name, folders + Words{"/usr/local/lib", "/usr/local/lib64"}));
    }
  }
  std::erase(paths, "");
  return paths;
}

std::vector<Input> link_inputs(const CompileOptions& options, const Roots& roots,
                               Words files_read) {
  std::set<std::string> named;
  for (const std::string& library :
       options.libraries + options.linker_libraries + options.named_files) {
    std::ranges::copy(file_names_of(library), std::inserter(named, named.end()));
  }
  const Words real_roots = transformed(roots, [](auto& root) { return real_path(root.path); });
  std::vector<Input> inputs;
  for (size_t index = 0; index < files_read.size(); ++index) {
    const std::string path = files_read[index];
    const std::string name = name_of(path);
    append(files_read, members_if_thin(path));
    auto home = static_cast<std::uint16_t>(
        std::ranges::find(real_roots, real_path(parent_of(path))) - real_roots.begin());
    const auto note_gap = [&](const RootedPath& place) {
      if (!file_stamp(place.path(roots))) {
        inputs.push_back({place, Input::not_a_file});
      }
    };
    const std::string stem = name.substr(0, name.rfind('.'));
    for (std::uint16_t sooner = 0; sooner < home && name.starts_with("lib"); ++sooner) {
      if (roots[sooner].role == Root::include ||
          (roots[sooner].role == Root::toolchain && named.contains(name))) {
        std::ranges::for_each(Words{name, stem + ".so", stem + ".a"},
                              [&](auto& twin) { note_gap({sooner, twin}); });
      }
    }
    // One that a script or a thin archive names is where that says, in whichever checkout.
    RootedPath place{.name = path};
    if (home < roots.size() && (named.contains(name) || roots[home].role == Root::toolchain)) {
      place = {home, name};
    } else if (path.starts_with("/usr/") || path.starts_with("/lib")) {
      place = {static_cast<std::uint16_t>(roots.size() - 1), path.substr(1)};
    }
    // A shared library's code is read when the output is loaded, not now.
    if (const auto digest = is_shared_library(path) ? std::nullopt : cache::file_digest(path)) {
      inputs.push_back({place, Input::file, *digest});
      if (named.contains(name) && name.ends_with(".a")) {
        note_gap({place.root, place.name.substr(0, place.name.size() - 1) + "so"});
      }
      if (place.root == RootedPath::k_absolute && home < roots.size()) {
        inputs.push_back({{home, name}, Input::file, *digest});
      }
    }
  }
  return inputs;
}

}  // namespace opkiln::daemon
