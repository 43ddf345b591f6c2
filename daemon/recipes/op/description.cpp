#include "daemon/recipes/op/description.hpp"

#include <filesystem>

#include "base/error.hpp"
#include "base/file_stamps.hpp"
#include "base/toml_table.hpp"
#include "client/protocol/installation.hpp"
#include "client/protocol/limits.hpp"

namespace opkiln::daemon {
namespace {

namespace fs = std::filesystem;

void add_source(OpDescription& op, const std::string& path, std::optional<std::string> text = {}) {
  const std::string ending = fs::path(path).extension();
  const bool is_device = ending == ".cu" || ending == ".cuh";
  if (!is_device && ending != ".cpp" && ending != ".cc" && ending != ".cxx") {
    fail("{} is neither C++ (.cpp, .cc, .cxx) nor CUDA (.cu, .cuh). Give it one of those endings.",
         path);
  }
  SourceSet& set = is_device ? op.device : op.host;
  const std::string folder = parent_of(path);
  auto root = std::ranges::find(set.roots, folder, &Root::path);
  if (root == set.roots.end()) {
    root = set.roots.insert(root, {folder, Root::source});
  }
  set.sources.push_back({{static_cast<std::uint16_t>(root - set.roots.begin()), name_of(path)},
                         text ? std::move(*text) : client::read_source(path)});
}

void add_shared_options(OpDescription& op, const std::map<std::string, std::string>& defines,
                        const Words& include_dirs, const std::string& directory) {
  for (CompileOptions* options : {&op.host.options, &op.device.options}) {
    for (const auto& [name, value] : defines) {
      options->add_macro(fmt::format("-D{}={}", name, value));
    }
    for (const std::string& folder : include_dirs) {
      options->include_roots.push_back({absolute(folder, directory), Root::include});
    }
  }
}

void read_manifest(OpDescription& op, const std::string& folder) {
  const std::string path = folder + "/op.toml";
  const auto stamp = file_stamp(path);
  if (!stamp) {
    fail("{} has no op.toml. Add one that lists its sources, or name a source file.", folder);
  }
  client::k_source_limit.check(path, stamp->size);
  const auto manifest = TomlTable::read(path);
  manifest.allow_only({"sources", "includes", "defines", "flags", "cuda_flags", "libraries",
                       "compiler", "variants"});
  if (manifest.texts("sources").empty()) {
    manifest.refuse("sources", R"(must list the op's files, as in sources = ["op.cpp"])");
  }
  for (const std::string& source : manifest.texts("sources")) {
    if (!file_stamp(absolute(source, folder))) {
      manifest.refuse("sources",
                      fmt::format("names {}, which is not a file in {}", source, folder));
    }
    add_source(op, absolute(source, folder));
  }
  add_shared_options(op, manifest.scalars("defines"), manifest.texts("includes"), folder);
  op.host.options.add(manifest.texts("flags"), folder);
  op.device.options.add(manifest.texts("cuda_flags"), folder);
  for (const std::string& library : manifest.texts("libraries")) {
    const std::string file = absolute(library, folder);
    const bool is_path = library.find('/') != std::string::npos || library.ends_with(".a") ||
                         library.ends_with(".so");
    op.host.options.libraries.push_back(is_path ? file : library);
  }
  op.compiler = manifest.text("compiler").value_or(op.compiler);
  if (op.compiler != "auto" && op.compiler != "system" && op.compiler != "nvcc") {
    manifest.refuse("compiler", R"(must be "auto", "system" (for $CXX) or "nvcc")");
  }
  op.variants = manifest.texts("variants");
}

// The folder of each built-in op, by name. They are grouped in families, such as norms/rms_norm.
std::map<std::string, std::string> built_in_folders() {
  static FileMemo<std::map<std::string, std::string>> memo;
  return memo.get("", [](Words& paths) {
    std::map<std::string, std::string> folders;
    for (const auto& family :
         fs::directory_iterator(paths.emplace_back(client::installation().built_in_ops()))) {
      for (const auto& entry : fs::directory_iterator(paths.emplace_back(family.path()))) {
        if (file_stamp(entry.path() / "op.toml")) {
          folders[entry.path().filename()] = entry.path();
        }
      }
    }
    return folders;
  });
}

void read_built_in(OpDescription& op, const client::Caller& caller) {
  const std::string folder = built_in_folders()[op.name];
  if (folder.empty()) {
    const bool is_here = fs::exists(absolute(op.name, caller.directory));
    fail(
        "there is no built-in op '{}'. The built-ins are {}. For your own op give a path, such as "
        "'./{}{}'.",
        op.name, join(built_in_ops(), ", "), op.name, is_here ? "" : ".cpp");
  }
  op.built_in = true;
  read_manifest(op, folder);
}

// Flags are for the host compiler if there is host code; macros and folders are for both.
void add_caller_options(OpDescription& op, const client::OpSpec& spec,
                        const std::string& directory) {
  add_shared_options(op, spec.defines, spec.include_dirs, directory);
  if (op.host.sources.empty()) {
    op.device.options.add(spec.flags, directory);
    return;
  }
  op.host.options.add(spec.flags, directory);
  CompileOptions given;
  given.add(spec.flags, directory);
  append(op.device.options.defines, given.defines);
  append(op.device.options.include_roots, given.include_roots);
}

}  // namespace

Words built_in_ops() {
  Words names;
  for (const auto& [name, folder] : built_in_folders()) {
    names.push_back(name);
  }
  return names;
}

bool names_built_in(const client::OpSpec& spec) {
  return !spec.source && spec.op.find_first_of("./") == std::string::npos;
}

OpDescription describe_op(const client::OpSpec& spec, const client::Caller& caller) {
  const std::string path = absolute(spec.op, caller.directory);
  OpDescription op{.name = names_built_in(spec) ? spec.op : name_of(path)};
  if (spec.source) {
    if (!fs::is_directory(parent_of(path))) {
      fail("there is no folder {}, where the includes of {} would be. Give the text a bare name.",
           parent_of(path), op.name);
    }
    add_source(op, path, spec.source);
  } else if (names_built_in(spec)) {
    read_built_in(op, caller);
  } else if (file_stamp(path) && op.name != "op.toml") {
    add_source(op, path);
  } else if (fs::exists(path)) {
    const std::string folder = file_stamp(path) ? parent_of(path) : path;
    op.name = fs::canonical(folder).filename();
    read_manifest(op, folder);
  } else {
    fail("there is no file or folder {}. Check the path; a bare name is one of the built-ins: {}.",
         path, join(built_in_ops(), ", "));
  }
  add_caller_options(op, spec, caller.directory);
  if (!op.built_in) {
    op.host.options.add_variable_roots(caller);
  }
  if (op.compiler == "nvcc") {
    op.device.options.add_variable_roots(caller);
  }
  for (SourceSet* set : {&op.host, &op.device}) {
    append(set->roots, set->options.roots());
    set->roots.push_back({client::installation().op_include_dir(), Root::system});
  }
  return op;
}

}  // namespace opkiln::daemon
