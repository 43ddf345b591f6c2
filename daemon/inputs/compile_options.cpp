#include "daemon/inputs/compile_options.hpp"

#include <algorithm>
#include <array>
#include <deque>
#include <utility>

#include "client/error.hpp"
#include "client/text.hpp"
#include "daemon/file_digests.hpp"
#include "daemon/files.hpp"
#include "daemon/words.hpp"

namespace opkiln::daemon {
namespace {

constexpr int k_most_response_files = 100;

// In search order.
constexpr std::array<std::pair<Root::Role, std::string_view>, 4> k_root_flags{
    {{Root::quote, "-iquote"},
     {Root::include, "-I"},
     {Root::system, "-isystem"},
     {Root::after, "-idirafter"}}};

// gcc's and nvcc's other spellings of the flags that name headers and macros.
constexpr std::array<std::pair<std::string_view, std::string_view>, 10> k_long_flags{
    {{"--include-path", "-I"},
     {"--include-directory", "-I"},
     {"-I", "-I"},
     {"--system-include", "-isystem"},
     {"-isystem", "-isystem"},
     {"--pre-include", "-include"},
     {"--include", "-include"},
     {"-include", "-include"},
     {"--define-macro", "-D"},
     {"--undefine-macro", "-U"}}};

void shorten(std::string& word) {
  const size_t equals = word.find('=');
  for (const auto& [spelling, usual] : k_long_flags) {
    if (word.substr(0, equals) == spelling) {
      word.replace(0, equals == std::string::npos ? equals : equals + 1, usual);
      return;
    }
  }
}

// Linker switches that act on the libraries after them.
bool is_positional(const std::string& word) {
  constexpr std::array k_switches{"whole-archive", "-Bstatic", "-Bdynamic", "as-needed", "-group"};
  return word.starts_with("-Wl,") && word.find(',', 4) == std::string::npos &&
         std::ranges::any_of(k_switches,
                             [&](const char* ending) { return word.ends_with(ending); });
}

// The value of `flag`, whether joined to it or the next word, if the first word is that flag.
std::optional<std::string> take_value(std::deque<std::string>& words, std::string_view flag) {
  if (!words.front().starts_with(flag)) {
    return std::nullopt;
  }
  std::string value = words.front().substr(flag.size());
  words.pop_front();
  if (value.empty()) {
    if (words.empty()) {
      client::fail("the flag {} needs a value after it.", flag);
    }
    value = std::move(words.front());
    words.pop_front();
  }
  return value;
}

bool take_root(std::deque<std::string>& words, const std::string& directory, Roots& roots) {
  for (const auto& [role, flag] : k_root_flags) {
    if (const auto folder = take_value(words, flag)) {
      roots.push_back({client::absolute(*folder, directory), role});
      return true;
    }
  }
  return false;
}

// As in -fplugin=FILE or -Wl,-T,FILE. The compiler runs elsewhere, so it gets the whole path.
std::string with_named_files(const std::string& word, const std::string& directory,
                             std::vector<std::string>& files) {
  std::string resolved;
  for (size_t start = 0; start <= word.size();) {
    const size_t end = std::min(word.find_first_of("=,", start), word.size());
    const std::string piece = word.substr(start, end - start);
    const std::string path = client::absolute(piece, directory);
    const bool is_file =
        start > 0 && piece.find_first_of("./") != std::string::npos && file_stamp(path);
    if (is_file) {
      files.push_back(path);
    }
    resolved += (is_file ? path : piece) + word.substr(end, 1);
    start = end + 1;
  }
  return resolved;
}

}  // namespace

void CompileOptions::add(const std::vector<std::string>& words, const std::string& directory) {
  int response_files = 0;
  for (std::deque<std::string> rest(words.begin(), words.end()); !rest.empty();) {
    shorten(rest.front());
    if (take_root(rest, directory, include_roots)) {
      continue;
    }
    if (const auto file = take_value(rest, "@")) {
      if (++response_files > k_most_response_files) {
        client::fail("the response file {} includes itself.", *file);
      }
      const auto inner = split_words(read_source(client::absolute(*file, directory)));
      rest.insert(rest.begin(), inner.begin(), inner.end());
    } else if (const auto defined = take_value(rest, "-D")) {
      defines.push_back("-D" + *defined);
    } else if (const auto undefined = take_value(rest, "-U")) {
      defines.push_back("-U" + *undefined);
    } else if (const auto header = take_value(rest, "-include")) {
      const std::string path = client::absolute(*header, directory);
      forced_includes.push_back(file_stamp(path) ? path : *header);
    } else if (rest.size() > 1 && (rest[0] == "-ccbin" || rest[0] == "--compiler-bindir")) {
      rest.pop_front();
      rest[0].insert(0, "-ccbin=");  // Alone, the path would pass for a library's.
    } else if (const auto folder = take_value(rest, "-L")) {
      library_dirs.push_back(client::absolute(*folder, directory));
    } else if (const auto name =
                   rest.front() == "-lineinfo" ? std::nullopt : take_value(rest, "-l")) {
      libraries.push_back(*name);
    } else {
      add_other(rest.front(), directory);
      rest.pop_front();
    }
  }
}

void CompileOptions::add_other(const std::string& word, const std::string& directory) {
  const std::string path = client::absolute(word, directory);
  const std::string name = client::name_of(path);
  if (word.starts_with("-imacros")) {
    client::fail("the headers behind -imacros cannot be tracked. Use -include.");
  }
  if (is_positional(word)) {
    libraries.push_back(word);
  } else if (word.starts_with('-') || !file_stamp(path)) {
    flags.push_back(with_named_files(word, directory, named_files));
  } else if (name.ends_with(".a") || name.ends_with(".o") ||
             name.find(".so") != std::string::npos) {
    libraries.push_back(path);
  } else if (!flags.empty() && (flags.back() == "-Xlinker" || flags.back() == "-T")) {
    flags.push_back(named_files.emplace_back(path));
  } else {
    client::fail(
        "the flag {} is a file, but not a library. List a C++ source among the op's sources.",
        word);
  }
}

void CompileOptions::add_variable_roots(const client::Caller& caller) {
  for (const auto& [name, role] :
       {std::pair("CPATH", Root::include), std::pair("CPLUS_INCLUDE_PATH", Root::system)}) {
    const std::string folders = client::variable(caller.environment, name).value_or("");
    for (size_t start = 0; !folders.empty() && start <= folders.size();) {
      // An empty entry is the working directory.
      const size_t end = std::min(folders.find(':', start), folders.size());
      include_roots.push_back(
          {client::absolute(folders.substr(start, end - start), caller.directory), role});
      start = end + 1;
    }
  }
}

void CompileOptions::append_roots(Roots& roots) const {
  for (const std::string& header : forced_includes) {
    if (header.starts_with('/')) {
      roots.push_back({client::parent_of(header), Root::source, client::name_of(header)});
    }
  }
  for (const auto& [role, flag] : k_root_flags) {
    std::ranges::copy_if(include_roots, std::back_inserter(roots),
                         [wanted = role](const Root& root) { return root.role == wanted; });
  }
}

std::vector<std::string> CompileOptions::macro_arguments() const {
  std::vector<std::string> words = defines;
  for (const std::string& header : forced_includes) {
    words.insert(words.end(), {"-include", header});
  }
  return words;
}

void CompileOptions::add_to(Key& key) const {
  std::vector<std::string> portable_flags = flags;
  for (size_t index = 0; index < named_files.size(); ++index) {
    const std::string& path = named_files[index];
    const std::string name = fmt::format("{} ({})", client::name_of(path), index + 1);
    key.add_content("file " + name, file_digest(path).value_or(cache::Digest{}));
    for (std::string& flag : portable_flags) {
      if (const size_t at = flag.find(path); at != std::string::npos) {
        flag.replace(at, path.size(), name);
      }
    }
  }
  key.add("flags", portable_flags);
  key.add("defines", defines);
  for (size_t index = 0; index < forced_includes.size(); ++index) {
    const std::string& header = forced_includes[index];
    const bool is_path = header.starts_with('/');
    key.add_content(
        fmt::format("-include {} ({})", is_path ? client::name_of(header) : header, index + 1),
        is_path ? file_digest(header).value_or(cache::Digest{}) : cache::Digest{});
  }
}

std::vector<std::string> root_arguments(const Roots& roots) {
  std::vector<std::string> words;
  for (const Root& root : roots) {
    for (const auto& [role, flag] : k_root_flags) {
      if (root.role == role) {
        words.insert(words.end(), {std::string(flag), root.path});
      }
    }
    if (root.role != Root::toolchain && root.path.find('=') == std::string::npos) {
      words.push_back("-ffile-prefix-map=" + root.prefix() + "=");
    }
  }
  return words;
}

}  // namespace opkiln::daemon
