#include "daemon/extension/plan.hpp"

#include <algorithm>
#include <fstream>

#include "client/error.hpp"
#include "client/text.hpp"
#include "daemon/file_memo.hpp"
#include "daemon/files.hpp"
#include "daemon/host/libraries.hpp"
#include "daemon/words.hpp"

namespace opkiln::daemon {
namespace {

// The build id follows the program headers. Without one, the symbol tables that come next will do.
constexpr size_t k_telling_library_bytes = size_t{256} << 10;

// nvcc's flags whose value could be taken for a flag of its own, or must move with them.
constexpr std::pair<std::string_view, std::string_view> k_nvcc_valued_flags[] = {
    {"-Xcompiler", "--compiler-options"}, {"-Xlinker", "--linker-options"},
    {"-Xptxas", "--ptxas-options"},       {"-Xcudafe", "--cudafe-options"},
    {"-gencode", "--generate-code"},      {"-ccbin", "--compiler-bindir"}};

// Spells each of those flags as one word, by its short name.
Words respell_nvcc_flags(const Words& words) {
  Words respelled;
  for (size_t index = 0; index < words.size(); ++index) {
    const std::string& word = words[index];
    const std::string name = word.substr(0, word.find('='));
    const auto* flag = std::ranges::find_if(k_nvcc_valued_flags, [&](const auto& known) {
      return known.first == name || known.second == name;
    });
    if (flag == std::end(k_nvcc_valued_flags) || (name == word && index + 1 == words.size())) {
      respelled.push_back(word);
    } else {
      const std::string value = name == word ? words[++index] : word.substr(name.size() + 1);
      respelled.push_back(fmt::format("{}={}", flag->first, value));
    }
  }
  return respelled;
}

// The host compiler is keyed by what it is, and the architectures in one order.
void read_cuda_flags(ExtensionPlan& plan) {
  constexpr std::string_view k_host_flag = "-ccbin=";
  Words flags;
  Words architectures;
  for (std::string& word : respell_nvcc_flags(plan.spec.cuda_cflags)) {
    if (word.starts_with(k_host_flag)) {
      plan.host_compiler = word.substr(k_host_flag.size());
    } else {
      (word.starts_with("-gencode=") ? architectures : flags).push_back(std::move(word));
    }
  }
  std::ranges::sort(architectures);
  architectures.erase(std::unique(architectures.begin(), architectures.end()), architectures.end());
  plan.cuda.add(flags + architectures, plan.spec.directory);
}

// The caller's own system folders are searched after torch's, as their flags follow torch's.
std::vector<std::uint16_t> number_roots(ExtensionPlan& plan, const CompileOptions& options) {
  Roots own;
  options.append_roots(own);
  std::vector<std::uint16_t> numbers;
  for (const Root& root : own) {
    numbers.push_back(plan.roots.size());
    plan.roots.push_back(root);
  }
  const auto before_torch = std::ranges::count_if(
      own, [](const Root& root) { return root.role != Root::system && root.role != Root::after; });
  for (size_t number = plan.torch_roots.size(); number-- > 0;) {
    numbers.insert(numbers.begin() + before_torch, number);
  }
  return numbers;
}

void add_units(ExtensionPlan& plan) {
  const auto cxx_numbers = number_roots(plan, plan.cxx);
  const auto cuda_numbers = number_roots(plan, plan.cuda);
  for (const std::string& path : plan.spec.sources) {
    const auto text = plan.spec.texts.find(path);
    ExtensionUnit& unit = plan.units.emplace_back();
    unit.is_cuda = path.ends_with(".cu") || path.ends_with(".cuh");
    unit.is_inline = text != plan.spec.texts.end();
    unit.set.options = unit.is_cuda ? plan.cuda : plan.cxx;
    unit.set.sources.push_back(
        {{0, client::name_of(path)}, unit.is_inline ? text->second : read_source(path)});
    unit.root_numbers = unit.is_cuda ? cuda_numbers : cxx_numbers;
    unit.root_numbers.insert(unit.root_numbers.begin(), plan.roots.size());
    plan.roots.push_back({client::parent_of(path), Root::source});
    for (const std::uint16_t number : unit.root_numbers) {
      unit.set.roots.push_back(plan.roots[number]);
    }
  }
}

cache::Digest identify_torch(const std::string& folder) {
  const auto version = file_digest(folder + "/version.py");
  if (!version) {
    client::fail("there is no torch in {}. Install it there, or name the folder that has it.",
                 folder);
  }
  std::string parts = version->hex();
  for (const char* name : {"c10", "torch_cpu", "torch_cuda", "torch_python"}) {
    parts += library_identity(fmt::format("{}/lib/lib{}.so", folder, name)).hex();
  }
  return cache::Digest::of(parts);
}

// Shared libraries are left to the toolchain's fingerprint: their code is not copied, and a machine
// that only runs the extension may lack the names that they are linked by.
void add_link_to(Key& key, const ExtensionPlan& plan) {
  Key options("link");
  plan.link.add_to(options);
  key.add_content("a linker flag or a file that one names", options.digest());
  Words order;
  for (size_t index = 0; index < plan.spec.ldflags.size(); ++index) {
    const std::string& word = plan.spec.ldflags[index];
    if (word.starts_with("-L")) {
      index += word == "-L" ? 1 : 0;
    } else {
      // A library with no soname is remembered by the path that it was given by.
      order.push_back(!word.starts_with('-') && is_shared(word) ? word : client::name_of(word));
    }
  }
  key.add("link order", order);
  const bool prefers_static =
      std::ranges::any_of(order, [](auto& word) { return word.find("static") != word.npos; });
  for (size_t index = 0; index < plan.link.libraries.size(); ++index) {
    const std::string& library = plan.link.libraries[index];
    std::string path = find_library(library, plan.library_dirs);
    if (prefers_static && is_shared(path)) {
      path = find_library(":lib" + library + ".a", plan.library_dirs);
    }
    if (!path.empty() && !is_shared(path)) {
      key.add_content(fmt::format("library {} ({})", client::name_of(path), index + 1),
                      file_digest(path).value_or(cache::Digest{}));
    }
  }
}

void add_surroundings_to(Key& key, const ExtensionPlan& plan) {
  key.add_content("torch's build", plan.torch_build);
  key.add("Python", plan.spec.python_abi);
  key.add("architecture", plan.target.cpu.architecture);
  if (plan.is_native) {
    key.add("native features", plan.target.cpu.features);
  }
}

}  // namespace

ExtensionPlan::ExtensionPlan(const client::ExtensionSpec& described, const client::Caller& caller,
                             const CpuTarget& cpu)
    : spec(described), target(cpu), torch_build(identify_torch(spec.torch_dir)) {
  if (spec.sources.empty()) {
    client::fail("{} has no sources. Give it at least one.", spec.name);
  }
  for (const std::string& folder : spec.torch_includes) {
    torch_roots.push_back({client::absolute(folder, spec.torch_dir), Root::system});
  }
  roots = torch_roots;
  cxx.add(spec.cflags, spec.directory);
  cxx.add_variable_roots(caller);
  read_cuda_flags(*this);
  cuda.add_variable_roots(caller);
  link.add(spec.ldflags, spec.directory);
  library_dirs = user_library_dirs(link, caller);
  is_native = std::ranges::any_of(cxx.flags + cuda.flags, [](const std::string& flag) {
    return flag.find("=native") != std::string::npos;
  });
  add_units(*this);
}

bool ExtensionPlan::has_cuda_sources() const {
  return std::ranges::any_of(units, &ExtensionUnit::is_cuda);
}

Key ExtensionPlan::key_of(const SourceSet& set, std::string_view kind) const {
  Key key = set.key(kind);
  add_surroundings_to(key, *this);
  return key;
}

Key ExtensionPlan::library_key() const {
  Key key("extension");
  add_surroundings_to(key, *this);
  for (size_t index = 0; index < units.size(); ++index) {
    const Source& source = units[index].source();
    key.add_content(fmt::format("source {} ({})", source.place.name, index + 1),
                    cache::Digest::of(source.text));
  }
  for (const auto& [language, options] : {std::pair("C++", &cxx), std::pair("CUDA", &cuda)}) {
    SourceSet flags{.options = *options};
    options->append_roots(flags.roots);
    key.add_all(std::string(language) + " ", flags.key("flags"));
  }
  key.add("torch's include path", spec.torch_includes);
  add_link_to(key, *this);
  return key;
}

cache::Digest library_identity(const std::string& path) {
  static FileMemo<cache::Digest> memo;
  return memo.get({path}, [&] {
    std::string head(k_telling_library_bytes, '\0');
    std::ifstream(path, std::ios::binary).read(head.data(), std::ssize(head));
    return cache::Digest::of(head + std::to_string(file_stamp(path).value_or(FileStamp{}).size));
  });
}

}  // namespace opkiln::daemon
