#include "daemon/recipes/command/link_options.hpp"

#include "base/elf.hpp"
#include "base/file.hpp"
#include "client/protocol/limits.hpp"
#include "daemon/recipes/command/line.hpp"

namespace opkiln::daemon {
namespace {

bool changes_how_symbols_bind(const Flag& flag) {
  const std::string text = join(flag.words, ",") + ",";
  const Words parts{"script", "-list",          "-Bsymbolic,", "-Bstatic",
                    "defs",   "--no-undefined", "--wrap",      ".a,"};
  // CMake's run paths and names may hold any word.
  const bool is_name = flag.words.size() == 1 && std::ranges::count(text, ',') == 3 &&
                       (text.starts_with("-Wl,-rpath,") || text.starts_with("-Wl,-soname,"));
  return flag.name.starts_with("-static") || flag.name == "-T" ||
         (flag.effect == Effect::for_linker && !is_name &&
          std::ranges::any_of(parts, [&](auto& part) { return contains(text, part); }));
}

// If it is in none of `folders`, only the name that it likely has.
std::string file_of_library(const std::string& name, const Words& folders) {
  const Words files = name.starts_with(':') ? Words{name.substr(1)}
                                            : Words{"lib" + name + ".so", "lib" + name + ".a"};
  for (const std::string& folder : folders) {
    for (const std::string& file : files) {
      if (const std::string path = absolute(file, folder); is_present(path)) {
        return path;
      }
    }
  }
  return name.ends_with("_static") ? files.back() : files.front();
}

Words cuda_functions_in(std::string_view archive) {
  Words functions;
  for (size_t at = 0; (at = archive.find(ELFMAG, at + 1)) != archive.npos;) {
    read_symbols(archive.substr(at), [&](const Elf64_Sym& symbol, const std::string& name) {
      if (symbol.st_info == ELF64_ST_INFO(STB_GLOBAL, STT_FUNC) && symbol.st_shndx != SHN_UNDEF &&
          (name.starts_with("cuda") || name.starts_with("__cuda"))) {
        functions.push_back(name);
      }
    });
  }
  return functions;
}

}  // namespace

StaticRuntime require_plain_link(const Words& command, const std::string& directory) {
  if (dialect_of(command[0]) != Dialect::gnu) {
    fail("nvcc links it");
  }
  const std::vector<Flag> flags = parse_flags({command.begin() + 1, command.end()}, Dialect::gnu);
  Words folders;
  for (const Flag& flag : flags) {
    if (changes_how_symbols_bind(flag)) {
      fail("its link has {}", join(flag.words, " "));
    } else if (flag.effect == Effect::library_dir) {
      folders.push_back(absolute(*flag.value, directory));
    }
  }
  std::string runtime;  // The first one supplies all functions.
  for (const Flag& flag : flags) {
    if (flag.effect != Effect::library && flag.effect != Effect::operand) {
      continue;
    }
    const std::string path = flag.effect == Effect::library ? file_of_library(*flag.value, folders)
                                                            : absolute(flag.words[0], directory);
    const std::string name = name_of(path);
    const bool is_runtime =
        name.starts_with("libcudart.so") || (name == "libcudart_static.a" && path != name);
    runtime = runtime.empty() && is_runtime ? path : runtime;
    // Only files with -rdc need the first. glibc leaves librt.a and others empty.
    const bool adds_nothing =
        name == "libcudadevrt.a" || (name.ends_with(".a") && head_of_file(path, 16) == "!<arch>\n");
    if (!is_runtime && !adds_nothing && !name.ends_with(".o") && !contains(name + ".", ".so.")) {
      fail("its link has {}{}", name.ends_with(".a") ? "the static library " : "", name);
    }
  }
  if (!runtime.ends_with(".a")) {
    return {};
  }
  return {runtime, cuda_functions_in(client::read_output(runtime))};
}

}  // namespace opkiln::daemon
