#include "daemon/recipes/command/package.hpp"

#include "base/file.hpp"
#include "base/file_stamps.hpp"
#include "client/protocol/launchers.hpp"

namespace opkiln::daemon {
namespace {

struct InstallerFolder {
  std::string_view start;  // Of its name.
  int depth;               // Of the package's root below it.
};

constexpr int k_marked_by_pkg_info = -1;

// Those of pip, uv and `python -m build`.
constexpr InstallerFolder k_installer_folders[] = {{"/pip-req-build-", 0},
                                                   {"/pip-install-", 1},
                                                   {"/pip-wheel-", 1},
                                                   {"/pip-download-", 1},
                                                   {"/git-v0/checkouts", 2},
                                                   {"/git-v1/checkouts", 2},
                                                   {"/sdists-v", k_marked_by_pkg_info},
                                                   {"/built-wheels-v", k_marked_by_pkg_info},
                                                   {"/build-via-sdist-", 1}};

std::string name_in_pkg_info(const std::string& folder) {
  return rest_of_line(head_of_file(folder + "/PKG-INFO", 1024), "\nName: ");
}

std::string unpacked_root(const std::string& folder) {
  const std::string path = folder + "/";
  for (const auto& [start, depth] : k_installer_folders) {
    size_t end = path.find(start);
    end = end == path.npos ? end : path.find('/', end + start.size());
    for (int level = 0; end != path.npos; ++level, end = path.find('/', end + 1)) {
      const std::string root = path.substr(0, end);
      if (depth == k_marked_by_pkg_info ? file_stamp(root + "/PKG-INFO").has_value()
                                        : level == depth) {
        return root;
      }
    }
  }
  return "";
}

}  // namespace

bool is_probe(const std::string& path) {
  return std::ranges::any_of(Words{"/CMakeTmp/", "/CMakeScratch/", "/CompilerId", "/_CMakeLTOTest",
                                   "/meson-private/", "/conftest."},
                             [&](const std::string& part) { return contains(path, part); });
}

std::optional<Package> find_package(const std::string& source, const client::Caller& caller) {
  const Environment& environment = caller.environment;
  if (const auto root = variable(environment, client::k_package_root_variable)) {
    return Package{variable(environment, client::k_package_variable).value_or(""),
                   absolute(*root, caller.directory),
                   variable(environment, client::k_editable_variable).has_value()};
  }
  for (const std::string& folder : {parent_of(source), caller.directory}) {
    if (const std::string root = unpacked_root(folder); !root.empty()) {
      return Package{name_in_pkg_info(root), root};
    }
  }
  return std::nullopt;
}

bool compiles_packages_source(const CommandLine& line, const client::Caller& caller) {
  const std::string source = absolute(line.source, caller.directory);
  const std::optional<Package> package = find_package(source, caller);
  return package && real_path(source).starts_with(real_path(package->root) + "/") &&
         !is_probe(absolute(line.output, caller.directory));
}

std::string name_for_listings(const std::string& source) {
  for (std::string folder = parent_of(source); folder != parent_of(folder);
       folder = parent_of(folder)) {
    if (std::string name = name_in_pkg_info(folder); !name.empty()) {
      return name;
    }
  }
  return "cc";
}

}  // namespace opkiln::daemon
