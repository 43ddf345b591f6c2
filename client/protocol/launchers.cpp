#include "client/protocol/launchers.hpp"

#include <filesystem>

#include "base/process.hpp"

namespace opkiln::client {

Environment without_launchers(Environment environment) {
  for (const std::string name : k_redirected_variables) {
    const auto earlier = environment.extract(std::string(k_earlier_prefix) + name);
    if (contains(variable(environment, name).value_or(""), k_launcher_folders)) {
      environment.erase(name);
      if (earlier) {
        environment[name] = earlier.mapped();
      }
    }
  }
  if (const auto path = environment.find("PATH"); path != environment.end()) {
    std::string& folders = path->second;
    for (size_t at = 0; (at = folders.find(k_launcher_folders)) != std::string::npos;) {
      const size_t start = folders.rfind(':', at) + 1;
      const size_t end = folders.find(':', at);
      const bool is_last = end == std::string::npos;
      folders.erase(is_last && start > 0 ? start - 1 : start, is_last ? end : end + 1 - start);
    }
  }
  return environment;
}

std::string behind_launcher(const std::string& program, const Environment& environment) {
  if (!contains(program, k_launcher_folders)) {
    return program;
  }
  const std::string name = name_of(program);
  const bool is_pinned = name == "nvcc" || name_of(parent_of(program)) == "named";
  std::error_code gone;
  return is_pinned
             ? std::filesystem::read_symlink(parent_of(program) + "/../real/" + name, gone).string()
             : find_program(name, environment, "");
}

bool is_source_name(const std::string& word) {
  constexpr std::array k_endings{".c", ".cpp", ".cc", ".cxx", ".c++", ".cp",
                                 ".C", ".CPP", ".cu", ".s",   ".S"};
  return !word.starts_with('-') &&
         std::ranges::any_of(k_endings, [&](const char* ending) { return word.ends_with(ending); });
}

bool asks_for_native_code(const std::string& word) {
  return contains(word, "-march=native") || contains(word, "-mcpu=native") ||
         contains(word, "-xHost") || contains(word, "-tp=native");
}

}  // namespace opkiln::client
