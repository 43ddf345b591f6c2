#include "daemon/op/description.hpp"

#include <algorithm>
#include <filesystem>

#include "client/error.hpp"
#include "client/installation.hpp"
#include "client/limits.hpp"
#include "client/text.hpp"
#include "client/toml_table.hpp"
#include "daemon/files.hpp"

namespace opkiln::daemon {
namespace {

namespace fs = std::filesystem;
using client::fail;

void add_source(OpDescription& op, const std::string& path, std::optional<std::string> text = {}) {
  const std::string ending = fs::path(path).extension();
  if (ending != ".cu" && ending != ".cpp" && ending != ".cc" && ending != ".cxx") {
    fail("{} is neither C++ (.cpp, .cc, .cxx) nor CUDA (.cu). Give it one of those endings.", path);
  }
  SourceSet& set = ending == ".cu" ? op.device : op.host;
  const std::string folder = client::parent_of(path);
  auto root = std::ranges::find(set.roots, folder, &Root::path);
  if (root == set.roots.end()) {
    root = set.roots.insert(root, {folder, Root::source});
  }
  set.sources.push_back(
      {{static_cast<std::uint16_t>(root - set.roots.begin()), client::name_of(path)},
       text ? std::move(*text) : read_source(path)});
}

void add_shared_options(OpDescription& op, const std::map<std::string, std::string>& defines,
                        const std::vector<std::string>& include_dirs,
                        const std::string& directory) {
  for (CompileOptions* options : {&op.host.options, &op.device.options}) {
    for (const auto& [name, value] : defines) {
      options->defines.push_back(fmt::format("-D{}={}", name, value));
    }
    for (const std::string& folder : include_dirs) {
      options->include_roots.push_back({client::absolute(folder, directory), Root::include});
    }
  }
}

void read_manifest(OpDescription& op, const std::string& folder) {
  const std::string path = folder + "/op.toml";
  const auto stamp = file_stamp(path);
  if (!stamp) {
    fail("{} has no op.toml. Add one that lists its sources, or name a source file.", folder);
  }
  client::check_source_size(path, stamp->size);
  const auto manifest = client::TomlTable::read(path);
  manifest.allow_only({"sources", "includes", "defines", "flags", "cuda_flags", "libraries",
                       "compiler", "variants"});
  if (manifest.texts("sources").empty()) {
    manifest.refuse("sources", R"(must list the op's files, as in sources = ["op.cpp"])");
  }
  for (const std::string& source : manifest.texts("sources")) {
    if (!file_stamp(client::absolute(source, folder))) {
      manifest.refuse("sources",
                      fmt::format("names {}, which is not a file in {}", source, folder));
    }
    add_source(op, client::absolute(source, folder));
  }
  add_shared_options(op, manifest.scalars("defines"), manifest.texts("includes"), folder);
  op.host.options.add(manifest.texts("flags"), folder);
  op.device.options.add(manifest.texts("cuda_flags"), folder);
  for (const std::string& library : manifest.texts("libraries")) {
    const std::string file = client::absolute(library, folder);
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
  std::map<std::string, std::string> folders;
  for (const auto& family : fs::directory_iterator(client::installation().built_in_ops())) {
    for (const auto& entry : fs::directory_iterator(family)) {
      if (file_stamp(entry.path() / "op.toml")) {
        folders[entry.path().filename()] = entry.path();
      }
    }
  }
  return folders;
}

void read_built_in(OpDescription& op, const client::Caller& caller) {
  const std::string folder = built_in_folders()[op.name];
  if (folder.empty()) {
    const bool is_here = fs::exists(client::absolute(op.name, caller.directory));
    fail(
        "there is no built-in op '{}'. The built-ins are {}. For your own op give a path, such as "
        "'./{}{}'.",
        op.name, client::join(built_in_ops(), ", "), op.name, is_here ? "" : ".cpp");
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
  std::ranges::copy(given.defines, std::back_inserter(op.device.options.defines));
  std::ranges::copy(given.include_roots, std::back_inserter(op.device.options.include_roots));
}

}  // namespace

Key SourceSet::key(std::string_view kind) const {
  Key key(kind);
  std::vector<std::string> order;
  for (const Source& source : sources) {
    const std::string name =
        source.place.name +
        (source.place.root == 0 ? "" : fmt::format(" ({})", source.place.root + 1));
    key.add_content("source " + name, cache::Digest::of(source.text));
    order.push_back(name);
  }
  key.add("sources", order);
  std::string roles;
  std::ranges::transform(roots, std::back_inserter(roles), &Root::role);
  key.add("include path", roles);
  options.add_to(key);
  return key;
}

std::string SourceSet::folders() const {
  std::string text;
  for (const Root& root : roots) {
    text += root.path + '\0';
  }
  return text + client::join(options.library_dirs, ":");
}

std::vector<std::string> SourceSet::preprocessor_arguments() const {
  std::vector<std::string> words = options.macro_arguments();
  std::ranges::copy(root_arguments(roots), std::back_inserter(words));
  return words;
}

std::vector<std::string> built_in_ops() {
  std::vector<std::string> names;
  for (const auto& [name, folder] : built_in_folders()) {
    names.push_back(name);
  }
  return names;
}

bool names_built_in(const client::OpSpec& spec) {
  return !spec.source && spec.op.find_first_of("./") == std::string::npos;
}

OpDescription describe_op(const client::OpSpec& spec, const client::Caller& caller) {
  const std::string path = client::absolute(spec.op, caller.directory);
  OpDescription op{.name = names_built_in(spec) ? spec.op : client::name_of(path)};
  if (spec.source) {
    if (!fs::is_directory(client::parent_of(path))) {
      fail("there is no folder {}, where the includes of {} would be. Give the text a bare name.",
           client::parent_of(path), op.name);
    }
    add_source(op, path, spec.source);
  } else if (names_built_in(spec)) {
    read_built_in(op, caller);
  } else if (file_stamp(path) && op.name != "op.toml") {
    add_source(op, path);
  } else if (fs::exists(path)) {
    const std::string folder = file_stamp(path) ? client::parent_of(path) : path;
    op.name = fs::canonical(folder).filename();
    read_manifest(op, folder);
  } else {
    fail("there is no file or folder {}. Check the path; a bare name is one of the built-ins: {}.",
         path, client::join(built_in_ops(), ", "));
  }
  add_caller_options(op, spec, caller.directory);
  if (!op.built_in) {
    op.host.options.add_variable_roots(caller);
  }
  if (op.compiler == "nvcc") {
    op.device.options.add_variable_roots(caller);
  }
  for (SourceSet* set : {&op.host, &op.device}) {
    set->options.append_roots(set->roots);
    set->roots.push_back({client::installation().op_include_dir(), Root::system});
  }
  return op;
}

}  // namespace opkiln::daemon
