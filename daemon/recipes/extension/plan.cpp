#include "daemon/recipes/extension/plan.hpp"

#include <numeric>

#include "base/file_stamps.hpp"
#include "client/protocol/limits.hpp"
#include "daemon/compile/own_paths.hpp"
#include "daemon/toolchain/libraries.hpp"

namespace opkiln::daemon {
namespace {

// The build id follows the program headers. Without one, the symbol tables that come next will do.
constexpr size_t k_telling_library_bytes = size_t{256} << 10;

// The host compiler is keyed by what it is, the architectures in one order, and the options that
// nvcc passes on in one spelling.
void read_cuda_flags(ExtensionPlan& plan) {
  Words flags;
  Words architectures;
  for (const Flag& flag : parse_flags(plan.spec.cuda_cflags, Dialect::nvcc)) {
    const std::string& name = flag.name;
    const bool is_joined = name == "-Xcompiler" || name == "-Xlinker" || name == "-Xptxas" ||
                           name == "-Xcudafe" || name == "-gencode";
    if (name == "-ccbin") {
      plan.host_compiler = *flag.value;
    } else {
      append(name == "-gencode" ? architectures : flags,
             is_joined ? Words{name + "=" + *flag.value} : flag.words);
    }
  }
  std::ranges::sort(architectures);
  architectures.erase(std::unique(architectures.begin(), architectures.end()), architectures.end());
  plan.cuda.add(flags + architectures, plan.spec.directory);
}

// The caller's own system folders are searched after torch's, as their flags follow torch's.
Roots search_path(ExtensionPlan& plan, const CompileOptions& options, const Roots& torchs) {
  Roots roots = options.roots();
  std::ranges::transform(roots, roots.begin(), [&](const Root& root) { return plan.number(root); });
  const auto is_late = [](const Root& root) {
    return root.role == Root::system || root.role == Root::after;
  };
  roots.insert(std::ranges::find_if(roots, is_late), torchs.begin(), torchs.end());
  return roots;
}

void add_sets(ExtensionPlan& plan) {
  const client::ExtensionSpec& spec = plan.spec;
  Roots torchs;
  for (const std::string& folder : spec.torch_includes) {
    torchs.push_back(plan.number(
        {.path = absolute(folder, spec.torch_dir), .role = Root::system, .skips_prescan = true}));
  }
  const Roots for_cxx = search_path(plan, plan.cxx, torchs);
  const Roots for_cuda = search_path(plan, plan.cuda, torchs);
  for (const size_t index : plan.link_order) {
    const std::string& path = spec.sources[index];
    const auto text = spec.texts.find(path);
    const bool is_cuda = path.ends_with(".cu") || path.ends_with(".cuh");
    plan.sets.push_back(
        {{{{0, name_of(path)},
           text != spec.texts.end() ? text->second : client::read_source(path)}},
         Roots{plan.number({parent_of(path), Root::source})} + (is_cuda ? for_cuda : for_cxx),
         is_cuda ? plan.cuda : plan.cxx});
  }
}

// Sets that search the same folders are walked together, as they mostly share their headers.
bool any_uses_own_path(const std::vector<SourceSet>& sets) {
  std::map<std::pair<bool, std::string>, SourceSet> merged;
  for (const SourceSet& set : sets) {
    if (const auto [alike, is_new] = merged.try_emplace({is_cuda(set), set.folders()}, set);
        !is_new) {
      append(alike->second.sources, set.sources);
    }
  }
  return std::ranges::any_of(merged, [](const auto& each) { return uses_own_path(each.second); });
}

cache::Digest identify_torch(const std::string& folder) {
  const auto version = cache::file_digest(folder + "/version.py");
  if (!version) {
    fail("there is no torch in {}. Install it there, or name the folder that has it.", folder);
  }
  std::string parts = version->hex();
  for (const char* name : {"c10", "torch_cpu", "torch_cuda", "torch_python"}) {
    parts += library_identity(fmt::format("{}/lib/lib{}.so", folder, name)).hex();
  }
  return cache::Digest::of(parts);
}

// Shared libraries are left to the toolchain's fingerprint: their code is not copied, and a machine
// that only runs the extension may lack the names that they are linked by.
void add_link_to(RequestKey& key, const ExtensionPlan& plan) {
  RequestKey options("link");
  plan.link.add_to(options);
  key.add_content("a linker flag or a file that one names", options.digest());
  Words order;
  for (size_t index = 0; index < plan.spec.ldflags.size(); ++index) {
    const std::string& word = plan.spec.ldflags[index];
    if (word.starts_with("-L")) {
      index += word == "-L" ? 1 : 0;
    } else {
      // A library with no soname is remembered by the path that it was given by.
      order.push_back(!word.starts_with('-') && is_shared(word) ? word : name_of(word));
    }
  }
  key.add("link order", order);
  const bool prefers_static = contains(join(order, " "), "static");
  for (size_t index = 0; index < plan.link.libraries.size(); ++index) {
    const std::string& library = plan.link.libraries[index];
    std::string path = find_library(library, plan.library_dirs);
    if (prefers_static && is_shared(path)) {
      path = find_library(":lib" + library + ".a", plan.library_dirs);
    }
    if (!path.empty() && !is_shared(path)) {
      key.add_content(fmt::format("library {} ({})", name_of(path), index + 1),
                      cache::file_digest(path).value_or(cache::Digest{}));
    }
  }
}

}  // namespace

ExtensionPlan::ExtensionPlan(const client::ExtensionSpec& described, const client::Caller& caller,
                             const CpuTarget& cpu, bool keeps_order)
    : spec(described),
      target(cpu),
      link_order(spec.sources.size()),
      torch_build(identify_torch(spec.torch_dir)) {
  if (spec.sources.empty()) {
    fail("{} has no sources. Give it at least one.", spec.name);
  }
  std::iota(link_order.begin(), link_order.end(), 0);
  std::ranges::sort(link_order, {}, [&](size_t index) {
    const std::string path = keeps_order ? "" : spec.sources[index];
    return std::tuple(name_of(path), path, index);
  });
  cxx.add(spec.cflags, spec.directory);
  cxx.add_variable_roots(caller);
  read_cuda_flags(*this);
  cuda.add_variable_roots(caller);
  link.add(spec.ldflags, spec.directory);
  library_dirs = user_library_dirs(link, caller);
  is_native = contains(join(cxx.flags + cuda.flags, " "), "=native");
  add_sets(*this);
  keeps_paths = any_uses_own_path(sets);
}

Root ExtensionPlan::number(Root root) {
  root.number_in_link = roots.size();
  return roots.emplace_back(std::move(root));
}

RequestKey ExtensionPlan::surroundings() const {
  RequestKey key("extension");
  key.add_content("torch's build", torch_build);
  key.add("Python", spec.python_abi);
  key.add("architecture", target.cpu.architecture);
  if (is_native) {
    key.add("native features", target.cpu.features);
  }
  return key;
}

RequestKey ExtensionPlan::library_key() const {
  RequestKey key = surroundings();
  for (size_t index = 0; index < sets.size(); ++index) {
    const Source& source = sets[index].sources[0];
    key.add_content(fmt::format("source {} ({})", source.place.name, index + 1),
                    cache::Digest::of(source.text));
  }
  key.add_all("C++ ", SourceSet{{}, cxx.roots(), cxx}.key("flags"));
  key.add_all("CUDA ", SourceSet{{}, cuda.roots(), cuda}.key("flags"));
  key.add("torch's include path", spec.torch_includes);
  add_link_to(key, *this);
  for (size_t index = 0; keeps_paths && index < sets.size(); ++index) {
    key.add(fmt::format("folders of source {}", index + 1), own_folders(sets[index]));
  }
  return key;
}

cache::Digest library_identity(const std::string& path) {
  static FileMemo<cache::Digest> memo;
  return memo.of_files({path}, [&] {
    std::string head = head_of_file(path, k_telling_library_bytes);
    head.resize(k_telling_library_bytes);
    return cache::Digest::of(head + std::to_string(file_stamp(path).value_or(FileStamp{}).size));
  });
}

}  // namespace opkiln::daemon
