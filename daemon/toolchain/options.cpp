#include "daemon/toolchain/options.hpp"

#include <array>
#include <utility>

#include "base/error.hpp"
#include "base/file_stamps.hpp"
#include "daemon/toolchain/libraries.hpp"

namespace opkiln::daemon {
namespace {

// In search order.
constexpr std::array<std::pair<Root::Role, std::string_view>, 4> k_root_flags{
    {{Root::quote, "-iquote"},
     {Root::include, "-I"},
     {Root::system, "-isystem"},
     {Root::after, "-idirafter"}}};

// A linker switch that acts on the libraries after it.
bool is_positional(const std::string& word) {
  constexpr std::array k_endings{"whole-archive", "-Bstatic", "-Bdynamic",
                                 "as-needed",     "-group",   "-state"};
  return std::ranges::any_of(k_endings, [&](const char* ending) { return word.ends_with(ending); });
}

// As in -fplugin=FILE or -Wl,-T,FILE. The compiler runs elsewhere, so it gets the whole path.
std::string with_named_files(const std::string& word, const std::string& directory, Words& files) {
  std::string resolved;
  for (size_t start = 0; start <= word.size();) {
    const size_t end = std::min(word.find_first_of("=,", start), word.size());
    const std::string mark = word[start] == '@' ? "@" : "";
    const std::string piece = word.substr(start + mark.size(), end - start - mark.size());
    const std::string path = absolute(piece, directory);
    const bool may_be_file = piece.find_first_of("./") != std::string::npos ||
                             word.substr(0, start).ends_with("-specs=");
    const bool is_file = (!mark.empty() || (start > 0 && may_be_file)) && file_stamp(path);
    if (is_file) {
      files.push_back(path);
    }
    resolved += mark + (is_file ? path : piece) + word.substr(end, 1);
    start = end + 1;
  }
  return resolved;
}

// Options for the assembler or Clang's front end can lead to files, and macros that are passed on
// are not scanned as those of -D are.
bool passes_on_hidden_input(const Flag& flag) {
  if (flag.effect == Effect::for_compiler) {
    const std::string text = join(flag.words, " ");
    return contains(text, "__TIME") || contains(text, "__DATE__") ||
           contains(text, "__has_include");
  }
  return (flag.name == "-Wa," || flag.name == "-Xassembler" || flag.name == "-Xclang") &&
         std::ranges::any_of(passed_on_by(flag), [](const std::string& word) {
           return word.starts_with("-I") || word.starts_with("-i");
         });
}

}  // namespace

void CompileOptions::add(const Words& words, const std::string& directory) {
  // An op's flags may name a file with @ for its device code too.
  const Words expanded = expand_response_files(words, Dialect::gnu, directory);
  for (const Flag& flag :
       parse_flags(expand_response_files(expanded, dialect, directory), dialect)) {
    unaccounted = flag.effect == Effect::response_file || passes_on_hidden_input(flag)
                      ? flag.words[0]
                      : unaccounted;
    const std::string value = flag.value.value_or("");
    const auto path = [&] { return absolute(value, directory); };
    switch (flag.effect) {
      case Effect::macro:
        add_macro(flag.name + value);
        break;
      case Effect::include_dir:
        add_include_dirs(flag, directory);
        break;
      case Effect::forced_include:
        forced_includes.push_back(file_stamp(path()) ? path() : value);
        break;
      case Effect::library_dir:
        library_dirs.push_back(path());
        break;
      case Effect::library:
        libraries.push_back(value);
        break;
      case Effect::dependencies:
        depfile = flag.name == "-MF" ? path() : depfile;
        depfile_target = flag.name == "-MT" || flag.name == "-MQ" ? value : depfile_target;
        break;
      case Effect::for_linker:
        add_for_linker(flag, directory);
        break;
      case Effect::for_compiler:
        add_passed_on(flag, directory);
        break;
      case Effect::operand:
        add_operand(flag, directory);
        break;
      default:
        add_as_text(flag, directory);
    }
  }
}

// Compilers end a macro at its first line break.
void CompileOptions::add_macro(std::string macro) {
  if (const size_t end = macro.find_last_of("\r\n", macro.find_last_not_of(" \t\r\n"));
      end != macro.npos) {
    if (macro.find("//") < end) {
      fail(
          "the macro {} has several lines, and a // would hide the later ones. Put it on one line.",
          macro.substr(2, macro.find_first_of("=(") - 2));
    }
    replace_all(macro, "\r\n", "\n");
    replace_all(macro, "\\\n", "");
    std::ranges::replace_if(macro, [](char c) { return c == '\n' || c == '\r'; }, ' ');
  }
  defines.push_back(std::move(macro));
}

// nvcc takes a list, but our own callers also name folders that have a comma.
void CompileOptions::add_include_dirs(const Flag& flag, const std::string& directory) {
  const bool is_list = dialect == Dialect::nvcc && contains(*flag.value, ",") &&
                       !folder_stamp(absolute(*flag.value, directory));
  const auto* const known =
      std::ranges::find(k_root_flags, flag.name, [](auto& it) { return it.second; });
  for (const std::string& folder : is_list ? split(*flag.value, ",") : Words{*flag.value}) {
    include_roots.push_back({absolute(folder, directory), known->first});
  }
}

void CompileOptions::add_as_text(const Flag& flag, const std::string& directory) {
  needs_system_linker |= flag.effect == Effect::link || flag.effect == Effect::for_linker;
  unaccounted = flag.effect == Effect::unaccounted ? flag.words[0] : unaccounted;
  for (const std::string& word :
       flag.name == "-ccbin" ? Words{"-ccbin=" + *flag.value} : flag.words) {
    const bool may_be_file =
        !word.starts_with('-') &&
        (flag.name == "-T" || flag.name == "-Xlinker" || word.find_first_of("./") != word.npos);
    flags.push_back(may_be_file && file_stamp(absolute(word, directory))
                        ? named_files.emplace_back(absolute(word, directory))
                        : with_named_files(word, directory, named_files));
  }
}

void CompileOptions::add_operand(const Flag& flag, const std::string& directory) {
  const std::string path = absolute(flag.name, directory);
  if (!file_stamp(path) || !unaccounted.empty()) {
    add_as_text(flag, directory);
  } else if (path.ends_with(".a") || path.ends_with(".o") || is_shared(path)) {
    libraries.push_back(path);
  } else {
    fail("the flag {} is a file, but not a library. List a C++ source among the op's sources.",
         flag.name);
  }
}

// Options that lead to headers or ask for a depfile count as if they were given directly.
void CompileOptions::add_passed_on(const Flag& flag, const std::string& directory) {
  Words inner = passed_on_by(flag);
  if (flag.name == "-Wp," && inner.size() > 1 && (inner[0] == "-MD" || inner[0] == "-MMD")) {
    inner[0] = "-MF";  // To the preprocessor itself, these two take the file's name.
  }
  // If the last one's value comes with a later flag, it takes this empty word.
  std::vector<Flag> parsed = parse_flags(inner + Words{""}, Dialect::gnu);
  const auto is_ours = [](const Flag& each) {
    return each.effect == Effect::include_dir || each.effect == Effect::forced_include ||
           each.effect == Effect::dependencies || each.effect == Effect::response_file;
  };
  if (parsed.back().effect != Effect::operand || std::ranges::none_of(parsed, is_ours)) {
    const bool is_unknown = parsed.back().effect != Effect::operand ||
                            std::ranges::count(parsed, Effect::unaccounted, &Flag::effect) > 0;
    add_as_text({flag.name, is_unknown ? Effect::unaccounted : flag.effect, {}, flag.words},
                directory);
    return;
  }
  parsed.pop_back();
  for (const Flag& each : parsed) {
    const std::string start = flag.name.ends_with(',') ? flag.name : flag.name + "=";
    add(is_ours(each) ? each.words : Words{start + join(each.words, ",")}, directory);
  }
}

void CompileOptions::add_for_linker(const Flag& flag, const std::string& directory) {
  const Words inner = passed_on_by(flag);
  if (!inner.empty() && std::ranges::all_of(inner, is_positional)) {
    libraries.push_back("-Wl," + join(inner, ","));
    return;
  }
  for (std::string word : inner) {
    word = std::exchange(m_open_linker_option, "") + word;
    for (const auto& [spelled, usual] : {std::pair("--library-path", "-L"), {"--library", "-l"}}) {
      if (word.substr(0, word.find('=')) == spelled) {
        word.replace(0, std::strlen(spelled) + 1, usual);
      }
    }
    if (word == "-L" || word == "-l") {
      m_open_linker_option = word;
    } else if (word.starts_with("-L")) {
      linker_dirs.push_back(absolute(word.substr(2), directory));
    } else if (word.starts_with("-l")) {
      linker_libraries.push_back(word.substr(2));
    }
  }
  add_as_text(flag, directory);
}

void CompileOptions::add_variable_roots(const client::Caller& caller, bool is_c) {
  for (const auto& [name, role] :
       {std::pair("CPATH", Root::include),
        std::pair(is_c ? "C_INCLUDE_PATH" : "CPLUS_INCLUDE_PATH", Root::system)}) {
    const std::string folders = variable(caller.environment, name).value_or("");
    for (size_t start = 0; !folders.empty() && start <= folders.size();) {
      // An empty entry is the working directory.
      const size_t end = std::min(folders.find(':', start), folders.size());
      include_roots.push_back(
          {absolute(folders.substr(start, end - start), caller.directory), role});
      start = end + 1;
    }
  }
}

Roots CompileOptions::roots() const {
  Roots roots;
  for (const std::string& header : forced_includes) {
    if (header.starts_with('/')) {
      roots.push_back({parent_of(header), Root::source, name_of(header)});
    }
  }
  for (const auto& [role, flag] : k_root_flags) {
    std::ranges::copy_if(include_roots, std::back_inserter(roots),
                         [wanted = role](const Root& root) { return root.role == wanted; });
  }
  return roots;
}

Words CompileOptions::macro_arguments() const {
  Words words = defines;
  for (const std::string& header : forced_includes) {
    words.insert(words.end(), {"-include", header});
  }
  return words;
}

void CompileOptions::add_to(RequestKey& key) const {
  Words portable_flags = flags;
  for (size_t index = 0; index < named_files.size(); ++index) {
    const std::string& path = named_files[index];
    const std::string name = fmt::format("{} ({})", name_of(path), index + 1);
    key.add_content("file " + name, cache::file_digest(path).value_or(cache::Digest{}));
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
        fmt::format("-include {} ({})", is_path ? name_of(header) : header, index + 1),
        is_path ? cache::file_digest(header).value_or(cache::Digest{}) : cache::Digest{});
  }
}

Words root_arguments(const Roots& roots, bool keeps_paths) {
  Words words;
  for (const Root& root : roots) {
    for (const auto& [role, flag] : k_root_flags) {
      if (root.role == role) {
        words.insert(words.end(), {std::string(flag), root.path});
      }
    }
    if (!keeps_paths && root.role != Root::toolchain && root.path.find('=') == std::string::npos) {
      words.push_back("-ffile-prefix-map=" + root.prefix() + "=");
    }
  }
  return words;
}

}  // namespace opkiln::daemon
