#include "client/protocol/jits.hpp"

#include "client/protocol/launchers.hpp"

namespace opkiln::client {
namespace {

std::string installed_package_of(const std::string& source) {
  const std::string site = site_folder_of(source);
  const size_t end = source.find('/', site.size());
  return site.empty() || end == source.npos ? "" : source.substr(site.size(), end - site.size());
}

}  // namespace

std::string JitLibrary::workspace_in(const Environment& environment) const {
  const auto moved = base::variable(environment, variable);
  const std::string home = base::variable(environment, "HOME").value_or("");
  if (!moved || variable.ends_with("_BASE")) {
    return trimmed_end(moved.value_or(home), "/").append(workspace);
  }
  return trimmed_end(moved->starts_with("~/") ? home + moved->substr(1) : *moved, "/");
}

bool asks_for_device_image(const std::string& word) {
  const std::string name = word.substr(word.starts_with("--") ? 1 : 0);
  return name == "-cubin" || name == "-ptx" || name == "-fatbin";
}

std::string site_folder_of(std::string_view path) {
  for (const std::string_view name : {"/site-packages/", "/dist-packages/"}) {
    if (const size_t start = path.rfind(name); start != path.npos) {
      return std::string(path.substr(0, start + name.size()));
    }
  }
  return "";
}

std::string jit_of(const Words& command, const Caller& caller) {
  const auto option = std::ranges::find_if(
      command, [](auto& word) { return word == "-o" || word == "--output-file"; });
  if (caller.environment.contains(k_package_root_variable) || command.end() - option < 2) {
    return "";
  }
  const auto whole = [&](const std::string& path) { return absolute(path, caller.directory); };
  const std::string output = whole(option[1]);
  const bool makes_image = std::ranges::any_of(command, asks_for_device_image);
  for (const JitLibrary& jit : k_jit_libraries) {
    const auto names_headers = [&](auto& word) { return contains(word, jit.headers); };
    const std::string workspace = whole(jit.workspace_in(caller.environment));
    // Some resolve the links in its path.
    if (contains(output, std::string(jit.workspace) + "/") || output.starts_with(workspace + "/") ||
        (makes_image && !jit.headers.empty() && std::ranges::any_of(command, names_headers))) {
      return std::string(jit.name);
    }
  }
  const auto source = std::ranges::find_if(command, is_source_name);
  if (source == command.end() || std::ranges::count(command, "-shared") > 0) {
    return "";
  }
  const std::string temporary = variable(caller.environment, "TMPDIR").value_or("/tmp");
  const std::string package = installed_package_of(whole(*source));
  const bool is_temporary = whole(*source).starts_with(trimmed_end(temporary, "/") + "/");
  return package.empty() && makes_image && is_temporary ? "nvcc" : package;
}

}  // namespace opkiln::client
