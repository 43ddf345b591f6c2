#include "daemon/recipes/command/old_sources.hpp"

#include "base/file.hpp"
#include "client/protocol/installation.hpp"
#include "client/protocol/limits.hpp"
#include "daemon/inputs/directives.hpp"

namespace opkiln::daemon {
namespace {

// How gcc, Clang and nvcc say that a name is unknown.
constexpr std::array k_unknown_name_phrases{
    "was not declared", "has not been declared", "does not name a", "is not a member of",
    "no arguments to",  "incomplete type",       "is undefined",    "has no member",
    "undeclared",       "unknown type name",     "no member named", "no type named",
    "no template named"};

// CUDA has moved headers from its include folder into these.
constexpr std::array k_toolkit_subfolders{"cccl", "nvtx3"};

std::string compat_folder() { return client::installation().prefix + "/share/opkiln/compat"; }

Words error_lines(std::string_view messages) {
  std::string text(messages);
  for (const char* quote : {"‘", "’", "\""}) {
    replace_all(text, quote, "'");
  }
  return filtered(split(text, "\n"), [](const std::string& it) { return contains(it, "error"); });
}

// Without template arguments, and without what the compiler suggests instead.
Words quoted_names(const std::string& error) {
  const Words pieces = split(error.substr(0, error.find("; did you mean")), "'");
  Words names;
  for (size_t index = 1; index < pieces.size(); index += 2) {
    names.push_back(pieces[index].substr(0, pieces[index].find_first_of("< ")));
  }
  return names;
}

Words unknown_names(const std::string& error) {
  if (contains(error, "DeprecatedTypeProperties") && contains(error, "ScalarType")) {
    return {"AT_DISPATCH(x.type())"};
  }
  const auto says = [&](const char* phrase) { return contains(error, phrase); };
  Words names = std::ranges::any_of(k_unknown_name_phrases, says) ? quoted_names(error) : Words{};
  // Compilers differ in whether the namespace comes first.
  if (names.size() == 2) {
    append(names, {names[0] + "::" + names[1], names[1] + "::" + names[0]});
  }
  return names;
}

std::string header_declaring(const std::string& name) {
  static const Words rows = split(client::read_source(compat_folder() + "/names.txt"), "\n");
  const auto stands_for_it = [&](const std::string& entry) {
    return entry.ends_with('*') ? name.starts_with(trimmed_end(entry, "*")) : name == entry;
  };
  for (const std::string& row : rows) {
    const Words words = split(row, " ");
    if (!row.starts_with('#') && std::any_of(words.begin() + 1, words.end(), stands_for_it)) {
      return words[0];
    }
  }
  return "";
}

std::string missing_header(const std::string& error) {
  const std::string text = rest_of_line(error, "fatal error: ");
  const size_t end = std::min(text.find(": No such file"), text.find(" file not found"));
  return end == text.npos ? "" : std::string(trimmed(text.substr(0, end), "'"));
}

// A header that is put before the source would not see such a macro.
bool configures_libraries(const std::string& source) {
  const auto is_setting = [](const MacroLine& line) {
    return line.name.starts_with("_GLIBCXX") || line.name.starts_with("THRUST_") ||
           line.name.starts_with("CUB_") || line.name.starts_with("CUDA_API_");
  };
  return std::ranges::any_of(scan_directives(client::read_source(source)).macro_lines, is_setting);
}

// nvcc lists the types of the arguments in the lines after its error.
bool passes_debug_synchronous(const std::string& error, std::string_view messages) {
  return contains(error, "cub::") && contains(error, "::Device") &&
         contains(error, "matches the argument list") && contains(messages, "bool)\n");
}

CompatFix fix_for_name(const std::string& name) {
  const std::string header = header_declaring(name);
  if (header.empty()) {
    return {};
  }
  if (is_present(compat_folder() + "/" + header)) {
    return {{"-isystem", compat_folder(), "-include", header},
            fmt::format("supplying {}, which this torch or CUDA has removed", name)};
  }
  return {{"-include", header},
          fmt::format("including <{}>, which other headers no longer bring in", header)};
}

CompatFix fix_for_header(const std::string& header, const Words& searched) {
  if (is_present(compat_folder() + "/" + header)) {
    return {{"-isystem", compat_folder()},
            fmt::format("supplying <{}>, which this torch has removed", header)};
  }
  for (const std::string& folder : searched) {
    for (const char* name : k_toolkit_subfolders) {
      if (const std::string moved = folder + "/" + name;
          is_present(folder + "/cuda_runtime.h") && is_present(moved + "/" + header)) {
        return {{"-isystem", moved},
                fmt::format("searching include/{}, to which CUDA has moved headers", name)};
      }
    }
  }
  return {};
}

}  // namespace

std::vector<CompatFix> fixes_for_errors(std::string_view messages, const CommandLine& line,
                                        const Words& toolkit_folders,
                                        const std::string& directory) {
  const auto whole = [&](const std::string& path) { return absolute(path, directory); };
  const bool may_include = line.language != "c" && !configures_libraries(whole(line.source));
  std::vector<CompatFix> fixes;
  Words present = line.arguments;
  const auto add = [&](const CompatFix& fix) {
    if (!fix.flags.empty() && std::ranges::search(present, fix.flags).empty()) {
      append(present, fix.flags);
      fixes.push_back(fix);
    }
  };
  for (const std::string& error : error_lines(messages)) {
    if (const std::string header = missing_header(error); !header.empty()) {
      add(fix_for_header(header, transformed(line.places, whole) + toolkit_folders));
    } else if (contains(error, "requires at least C++17") ||
               contains(error, "requires at least C++ 17")) {
      add({{"-std=c++17"}, "compiling as C++17, which this CUDA's headers need"});
    } else if (passes_debug_synchronous(error, messages)) {
      add({{"-I", compat_folder() + "/cub2"},
           "ignoring the argument debug_synchronous, which CUB no longer takes"});
    } else if (contains(error, " lerp(") && contains(error, "conflicts with")) {
      add({{"-I", compat_folder() + "/no_global_lerp"},
           "keeping C++20's lerp out of the global namespace, where this package has its own"});
    }
    for (const std::string& name : may_include ? unknown_names(error) : Words{}) {
      add(fix_for_name(name));
    }
  }
  return fixes;
}

}  // namespace opkiln::daemon
