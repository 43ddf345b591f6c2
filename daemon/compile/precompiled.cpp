#include "daemon/compile/precompiled.hpp"

#include "base/file.hpp"
#include "base/file_stamps.hpp"
#include "client/protocol/installation.hpp"
#include "client/protocol/limits.hpp"
#include "daemon/compile/judge.hpp"

namespace opkiln::daemon {
namespace {

// It is kept both in the database and as a file, which may take half of the store's size.
constexpr std::uint64_t k_least_store_bytes = std::uint64_t{600} << 20;

// Those that builds usually set and that these headers read. A source that sets any other which
// they read is refused by the worker.
constexpr std::array k_header_macros{"NDEBUG",
                                     "_FORTIFY_SOURCE",
                                     "_GLIBCXX_ASSERTIONS",
                                     "_GLIBCXX_USE_CXX11_ABI",
                                     "PYBIND11_BUILD_ABI",
                                     "PYBIND11_COMPILER_TYPE",
                                     "PYBIND11_STDLIB",
                                     "__GXX_ABI_VERSION"};

// The unused function has Clang instantiate what nearly every binding needs. No object gets code
// from it. The worker takes its namespace for the header's end.
constexpr const char* k_header_text = R"(#pragma GCC system_header
#include <torch/extension.h>
#if __has_include(<torch/script.h>)
#include <torch/script.h>
#endif
namespace opkiln_ahead {
#ifdef PYBIND11_VERSION_MAJOR
using at::Tensor;
using Tensors = std::vector<Tensor>;
template <class Result, class... Parameters>
void bind(pybind11::module_& module) {
  Result (*function)(Parameters...) = nullptr;
  module.def("", function);
  module.def("", function, "");
}
inline void instantiate(pybind11::module_& module) {
  bind<Tensor, Tensor>(module);
  bind<Tensor, Tensor, Tensor>(module);
  bind<Tensor, const Tensor&>(module);
  bind<void, Tensor&, int, int64_t, float, double, bool, std::string>(module);
  bind<Tensors, Tensors, std::vector<Tensors>, std::vector<int64_t>>(module);
  bind<std::tuple<Tensor, Tensor>, c10::optional<Tensor>, c10::optional<int64_t>>(module);
}
#endif
}
)";

bool holds(const Root& root, const std::string& name) { return is_present(root.prefix() + name); }

bool is_pythons(const Root& root) { return holds(root, "Python.h") && holds(root, "patchlevel.h"); }

// These are written for g++'s own built-in functions.
bool is_gccs_own(const Root& root) {
  return root.role == Root::toolchain && holds(root, "stdarg.h");
}

Root clangs_own() {
  return {client::installation().clang_resource_dir() + "/include", Root::toolchain};
}

// Values such as 1 or "_cxxabi1011". Any other could be the user's text.
bool is_usual_value(const std::string& value) {
  const std::string bare(trimmed(value, "\""));
  const bool is_abi = bare == "_gcc" || bare == "_libstdcpp" || bare.starts_with("_cxxabi");
  return bare.substr(is_abi ? std::min(bare.find_first_of("0123456789"), bare.size()) : 0)
             .find_first_not_of("0123456789") == std::string::npos;
}

bool has_usual_values(const Words& defines) {
  return std::ranges::all_of(
      defines, [](const std::string& define) { return is_usual_value(rest_of_line(define, "=")); });
}

// Whether a folder that is searched earlier has something by a name that the header looked for.
std::string shadowed_name(const cache::Record& record, const CompileUnit& header,
                          const CompileUnit& unit) {
  std::vector<Roots> earlier(header.all_roots().size());
  Roots others;
  for (const Root& root : unit.all_roots()) {
    const std::string mount = root.role == Root::source ? "" : mounted_as(root, header);
    if (!mount.empty()) {
      earlier.at(std::stoul(name_of(mount))) = others;
    } else if (root.role != Root::source && root.role != Root::after &&
               root.role != Root::toolchain) {
      others.push_back(root);
    }
  }
  std::map<std::string, bool> has_folder;
  for (const Input& input : decode_inputs(record.inputs)) {
    const auto& [number, name] = input.place;
    for (const Root& root : number < earlier.size() ? earlier[number] : Roots{}) {
      const auto [known, is_new] =
          has_folder.try_emplace(root.prefix() + name.substr(0, name.find('/')));
      known->second = is_new ? is_present(known->first) : known->second;
      if (known->second && holds(root, name)) {
        return root.prefix() + name;
      }
    }
  }
  return "";
}

// Headers that Clang cannot read give a record with no artifact, so that nobody tries again.
Built precompile(const Session& session, const CompileUnit& header) {
  return run_unit_with(session, header, ScratchDir(session.caller), [](const ToolRun& run) {
    BindingsJob job = job_with_header(run.unit);
    job.source = {std::string(k_mounts) + "torch.h", k_header_text};
    // Optimising only adds the C library's inline functions, which serve any level.
    append(job.arguments,
           {"-O2", "-w", "-fpch-instantiate-templates", "-Xclang", "-fno-pch-timestamp"});
    for (size_t number = 0; number < job.mounted.size(); ++number) {
      append(job.arguments, {"-isystem", mount_point(number)});
    }
    const BindingsResult result = run_bindings_job(run, job);
    if (!result.refusal.empty()) {
      write_file(run.output, "");
    }
    return ToolResult{.readings = {.files = result.files_read, .header_tests = result.header_tests},
                      .signatures = result.refusal};
  });
}

BuildRequest header_request(const CompileUnit& header, const Session& session) {
  RequestKey key = SourceSet{header.set.sources, header.all_roots(), header.set.options}.key("pch");
  key.add("Clang's flags", header.flags);
  // The record's inputs tell all builds apart, but a key has room for only a few records.
  for (const char* name : {"torch/version.h", "patchlevel.h", "bits/c++config.h", "features.h"}) {
    for (const Root& root : header.all_roots()) {
      if (const auto digest = cache::file_digest(root.prefix() + name)) {
        key.add_content(name, *digest);
      }
    }
  }
  return {.key = key,
          .op = "torch",
          .kind = "header",
          .variant = "headers",
          .failure_key = header.set.folders(),
          .expected_memory = k_torch_compile_bytes,
          .is_copied = true,
          .judge = [&](auto& record) { return judge(session, record, Expectation::of(header)); },
          .build = [&](const Session& shared) { return precompile(shared, header); }};
}

}  // namespace

bool shapes_header(const std::string& define) {
  return std::ranges::count(k_header_macros, define.substr(2, define.find('=') - 2)) > 0;
}

std::optional<CompileUnit> header_unit_for(const CompileUnit& unit, const Words& gcc_macros) {
  CompileUnit header{UnitKind::header,
                     "torch's headers",
                     embedded_toolchain(),
                     {.sources = {{{.name = "/torch.h"}, k_header_text}}}};
  // A precompiled header is only for the very build of Clang that made it.
  header.toolchain.fingerprint =
      cache::file_digest(client::installation().worker()).value_or(cache::Digest{});
  Roots& roots = header.set.roots;
  const auto has = [&](const std::string& name) {
    return std::ranges::any_of(header.all_roots(), [&](auto& root) { return holds(root, name); });
  };
  for (const Root& root : unit.all_roots()) {
    const bool is_searched = root.role == Root::include || root.role == Root::system;
    if (root.role == Root::toolchain && name_of(root.path) != "include-fixed") {
      header.toolchain.roots.push_back(is_gccs_own(root) ? clangs_own()
                                                         : Root{root.path, Root::toolchain});
    } else if (is_searched && mounted_as(root, header).empty() &&
               (root.skips_prescan ? holds(root, "torch") : is_pythons(root))) {
      roots.push_back({.path = root.path, .role = Root::system, .skips_prescan = true});
    }
  }
  if (!has("torch/extension.h") || !has("pybind11/pybind11.h") || !has("Python.h")) {
    return std::nullopt;
  }
  Words& defines = header.set.options.defines;
  for (const std::string& line : gcc_macros) {
    const Words words = split(line, " ");
    if (words.size() > 1 && shapes_header("-D" + words[1])) {
      defines.push_back(fmt::format("-D{}={}", words[1], rest_of_line(line, words[1] + " ")));
    }
  }
  // Before version 3, pybind11 shares types only among modules that name the same compiler.
  if (!has("pybind11/conduit/pybind11_platform_abi_id.h") &&
      !contains(join(defines, " "), "PYBIND11_COMPILER_TYPE")) {
    defines.emplace_back("-DPYBIND11_COMPILER_TYPE=\"_gcc\"");
  }
  std::ranges::sort(defines);
  const std::string standard =
      value_of(parse_flags(unit.toolchain.probed_flags, Dialect::gnu), "-std");
  // Symbols are spelled as by g++, which Clang 18 stopped doing. Where the language leaves a result
  // undefined, Clang is to assume no more than g++ may.
  header.flags = {"-std=" + (standard.empty() ? "gnu++17" : standard),
                  "-fPIC",
                  "-fclang-abi-compat=17",
                  "-ffp-contract=off",
                  "-fwrapv",
                  "-fno-strict-aliasing",
                  "-fno-strict-return"};
  return has_usual_values(defines) ? std::optional(header) : std::nullopt;
}

std::string mounted_as(const Root& root, const CompileUnit& header) {
  const Roots roots = header.all_roots();
  const auto wanted = real_path(is_gccs_own(root) ? clangs_own().path : root.path);
  const auto same =
      std::ranges::find_if(roots, [&](const Root& each) { return real_path(each.path) == wanted; });
  return same == roots.end() ? "" : mount_point(same - roots.begin());
}

BindingsJob job_with_header(const CompileUnit& header) {
  BindingsJob job{.arguments = {"--target=x86_64-unknown-linux-gnu", "--no-default-config",
                                "--sysroot=/opkiln-headers", "-resource-dir=/opkiln-headers",
                                "-nostdinc", "-U__GXX_ABI_VERSION", "-Wno-builtin-macro-redefined",
                                "-Wno-unused-command-line-argument"}};
  append(job.arguments, header.flags + header.set.options.defines);
  for (const Root& root : header.all_roots()) {
    job.arguments.push_back(fmt::format("-ffile-prefix-map={}/=", mount_point(job.mounted.size())));
    job.mounted.push_back(root.path);
  }
  job.arguments.emplace_back("-fno-file-reproducible");  // Which would tidy __FILE__.
  return job;
}

BindingsResult run_bindings_job(const ToolRun& run, BindingsJob job) {
  job.output = run.output;
  run.session.trace("giving the embedded Clang {} {}", quote_words(job.arguments), job.source.path);
  const Words files{run.scratch / "opkiln_job", run.scratch / "opkiln_result"};
  write_file(files[0], pack(job));
  const std::string& directory = run.unit.directory;
  check_tool(run, run.session.run(
                      {.arguments = Words{client::installation().worker(), "--bindings"} + files,
                       .directory = directory.empty() ? "/" : directory}));
  return unpack<BindingsResult>(client::read_output(files[1]));
}

cache::Entry obtain_header(Builder& builder, const Session& session, const CompileUnit& header,
                           const CompileUnit& unit, bool may_make) {
  if (session.settings.max_size < k_least_store_bytes) {
    fail("OPKILN_MAX_SIZE leaves no room for torch's precompiled headers");
  }
  const BuildRequest request = header_request(header, session);
  auto entry = may_make ? builder.obtain(session, request).entry
                        : builder.find(session, request, cache::Lookup::everywhere);
  if (!entry) {
    fail("it looks numerical, so torch's headers are not precompiled for it");
  }
  if (entry->record->artifact_size == 0) {
    fail("Clang cannot read torch's headers: {}", entry->record->details);
  }
  if (const std::string name = shadowed_name(*entry->record, header, unit); !name.empty()) {
    fail("{} hides a precompiled header", name);
  }
  if (entry->file.empty()) {
    builder.cache().deliverer().move_to_file(session.access, *entry);
  }
  if (entry->file.empty()) {
    fail("the cache cannot hold torch's precompiled headers");
  }
  return std::move(*entry);
}

}  // namespace opkiln::daemon
