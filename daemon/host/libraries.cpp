#include "daemon/host/libraries.hpp"

#include <algorithm>
#include <charconv>

#include "client/error.hpp"
#include "client/text.hpp"
#include "daemon/file_digests.hpp"

namespace opkiln::daemon {

std::string find_library(const std::string& library, const std::vector<std::string>& folders) {
  if (library.starts_with('/')) {
    return library;
  }
  const auto names = library.starts_with(':')
                         ? std::vector{library.substr(1)}
                         : std::vector{"lib" + library + ".so", "lib" + library + ".a"};
  for (const std::string& folder : folders) {
    for (const std::string& name : names) {
      if (std::string path = client::absolute(name, folder); file_stamp(path)) {
        return path;
      }
    }
  }
  return "";
}

std::vector<std::string> user_library_dirs(const CompileOptions& options,
                                           const client::Caller& caller) {
  std::vector<std::string> folders = options.library_dirs;
  for (const std::string& folder :
       client::split(client::variable(caller.environment, "LIBRARY_PATH").value_or(""), ":")) {
    folders.push_back(client::absolute(folder, caller.directory));
  }
  return folders;
}

bool is_shared(const std::string& path) {
  return client::name_of(path).find(".so") != std::string::npos;
}

void add_libraries_to(Key& key, const CompileOptions& options, const client::Caller& caller) {
  std::vector<std::string> order;
  for (const std::string& library : options.libraries) {
    const std::string path = find_library(library, user_library_dirs(options, caller));
    order.push_back(path.empty() ? library : is_shared(path) ? path : client::name_of(path));
    if (!path.empty()) {
      key.add_content(fmt::format("library {} ({})", client::name_of(path), order.size()),
                      file_digest(path).value_or(cache::Digest{}));
    }
  }
  // -Bstatic passes over the shared library of that name.
  for (const std::string& library : std::ranges::count(order, "-Wl,-Bstatic") > 0
                                        ? options.libraries
                                        : std::vector<std::string>{}) {
    const std::string archive =
        find_library(":lib" + library + ".a", user_library_dirs(options, caller));
    key.add_content("archive " + client::name_of(archive),
                    file_digest(archive).value_or(cache::Digest{}));
  }
  key.add("libraries", order);
}

std::vector<std::string> library_arguments(const CompileOptions& options,
                                           const client::Caller& caller) {
  std::vector<std::string> words;
  const auto folders = user_library_dirs(options, caller);
  for (const std::string& folder : folders) {
    words.push_back("-L" + folder);
  }
  for (const std::string& library : options.libraries) {
    words.push_back(library.starts_with('/') || library.starts_with("-Wl,") ? library
                                                                            : "-l" + library);
    const std::string path = find_library(library, folders);
    // CUDA's stubs are for linking only, and must never be found in place of the driver.
    if (is_shared(path) && !client::parent_of(path).ends_with("/stubs")) {
      words.insert(words.end(), {"-Xlinker", "-rpath", "-Xlinker", client::parent_of(path)});
    }
  }
  return words;
}

std::vector<Input> system_library_inputs(const CompileOptions& options,
                                         const SystemCompiler& compiler) {
  std::vector<Input> inputs;
  for (const std::string& library : options.libraries) {
    const std::string path =
        library.starts_with('/') ? "" : find_library(library, compiler.library_dirs);
    // A shared library's code is read when the op is loaded, not now.
    if (const auto digest = is_shared(path) ? std::nullopt : file_digest(path)) {
      inputs.push_back({{.name = path}, Input::file, *digest});
    }
  }
  return inputs;
}

int glibc_needed_by(std::string_view library) {
  constexpr std::string_view k_prefix("\0GLIBC_2.", 9);
  int newest = 0;
  for (size_t at = library.find(k_prefix); at != std::string_view::npos;
       at = library.find(k_prefix, at + 1)) {
    int minor = 0;
    std::from_chars(library.data() + at + k_prefix.size(), library.data() + library.size(), minor);
    newest = std::max(newest, 2000 + minor);
  }
  return newest;
}

}  // namespace opkiln::daemon
