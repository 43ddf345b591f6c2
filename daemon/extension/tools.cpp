#include "daemon/extension/tools.hpp"

#include <algorithm>

#include "client/error.hpp"
#include "client/text.hpp"
#include "daemon/cuda/discovery.hpp"
#include "daemon/cuda/host_compiler.hpp"
#include "daemon/files.hpp"
#include "daemon/host/libraries.hpp"
#include "daemon/host/text_compile.hpp"

namespace opkiln::daemon {
namespace {

// "native" would mean the daemon's CPU. For nvcc it stands among the values of an -Xcompiler.
Words spell_out_native(const Session& session, const ExtensionPlan& plan, const Words& command,
                       const Words& flags) {
  if (!plan.is_native) {
    return flags;
  }
  constexpr std::string_view k_host_flags = "-Xcompiler=";
  const Words features =
      level_flags(plan.target) + known_extra_flags(session, command, plan.target);
  Words spelled;
  for (const std::string& flag : flags) {
    if (is_native(flag)) {
      append(spelled, features);
    } else if (flag.starts_with(k_host_flags) && flag.find("=native") != std::string::npos) {
      const Words inner = client::split(flag.substr(k_host_flags.size()), ", ");
      for (const std::string& word : spell_out_native(session, plan, command, inner)) {
        spelled.push_back(std::string(k_host_flags) + word);
      }
    } else if (flag != "-mtune=native") {
      spelled.push_back(flag);
    }
  }
  return spelled;
}

// OPKILN_NVCC's, else the one that torch would run, else the nearest.
std::optional<CudaToolchain> find_nvcc(const Session& session, const ExtensionPlan& plan) {
  client::Settings settings = session.settings;
  const std::string at_home = plan.spec.cuda_home + "/bin/nvcc";
  if (settings.nvcc.empty()) {
    const bool is_at_home = !plan.spec.cuda_home.empty() && file_stamp(at_home);
    settings.nvcc = plan.spec.nvcc.empty() && is_at_home ? at_home : plan.spec.nvcc;
  }
  std::string problems;
  for (CudaFind& find : survey_cuda(session.caller, settings, CudaCompiler::nvcc, true)) {
    if (find.problem.empty()) {
      return std::move(find.toolchain);
    }
    problems += fmt::format(" {} cannot be used: {}.", find.toolchain.path, find.problem);
  }
  if (plan.has_cuda_sources()) {
    client::fail(
        "it has CUDA sources, and no nvcc was found. Install the CUDA toolkit of torch's major "
        "version, and set CUDA_HOME.{}",
        problems);
  }
  return std::nullopt;
}

// With links resolved, as nvcc reaches the same folders by other names.
Words cuda_include_dirs(const Session& session, const ExtensionPlan& plan,
                        const std::optional<CudaToolchain>& nvcc) {
  Words folders = nvcc ? nvcc->include_dirs : Words{};
  if (!plan.spec.cuda_home.empty() && (!nvcc || session.settings.nvcc.empty())) {
    folders.insert(folders.begin(), plan.spec.cuda_home + "/include");
  }
  Words real;
  for (const std::string& folder : folders) {
    // As a flag, /usr/include would break the C++ library's #include_next.
    const std::string path = real_path(folder);
    if (!path.empty() && path != "/usr/include" && std::ranges::count(real, path) == 0) {
      real.push_back(path);
    }
  }
  return real;
}

ExtensionCompiler find_cxx(const Session& session, const ExtensionPlan& plan) {
  const Words command = system_compiler_command(session.caller);
  if (command.empty()) {
    client::fail("it needs a C++ compiler, and {} was not found. Install g++, or set CXX.",
                 client::variable(session.caller.environment, "CXX").value_or("c++"));
  }
  const Words flags = spell_out_native(session, plan, command, plan.cxx.flags);
  const auto host = probe_system_compiler(session, command, flags);
  return {.host = host, .flags = flags, .label = host->label, .fingerprint = host->fingerprint};
}

ExtensionCompiler plan_nvcc(const Session& session, const ExtensionPlan& plan,
                            const CudaToolchain& nvcc) {
  const Words named = plan.host_compiler.empty() ? Words{} : Words{"-ccbin", plan.host_compiler};
  CudaPlan chosen{.toolchain = nvcc};
  try {
    chosen.host_compiler = choose_host_compiler(nvcc, session.caller, plan.cuda.flags + named);
  } catch (const client::Error& error) {
    client::fail("{} cannot be used: {}.", nvcc.label(), error.what());
  }
  const auto host = probe_system_compiler(session, {chosen.host_compiler}, {});
  const cache::Digest own = cuda_fingerprint(chosen, session.caller.environment);
  return {.host = host,
          .flags = spell_out_native(session, plan, host->command, plan.cuda.flags),
          .label = nvcc.label(),
          .fingerprint = cache::Digest::of(own.hex() + host->fingerprint.hex())};
}

// `shared` are the last of `all` but for the compilers' own, and start at `first_shared`.
void give_roots(ExtensionCompiler& compiler, const Roots& shared, size_t first_shared, Roots& all) {
  compiler.roots = shared;
  for (size_t index = 0; index < shared.size(); ++index) {
    compiler.root_numbers.push_back(first_shared + index);
  }
  for (const Root& root : compiler.host->roots) {
    compiler.roots.push_back(root);
    compiler.root_numbers.push_back(all.size());
    all.push_back(root);
  }
}

}  // namespace

ExtensionTools::ExtensionTools(const Session& session, const ExtensionPlan& plan)
    : cxx(find_cxx(session, plan)), all_roots(plan.roots), label(cxx.label) {
  Roots shared{{plan.spec.python_include, Root::system}};
  if (!plan.spec.cuda_cflags.empty()) {
    nvcc = find_nvcc(session, plan);
    for (const std::string& folder : cuda_include_dirs(session, plan, nvcc)) {
      shared.push_back({folder, Root::system});
      append(cuda_library_dirs, {folder + "/../lib64", folder + "/../lib"});
    }
  }
  all_roots.insert(all_roots.end(), shared.begin(), shared.end());
  give_roots(cxx, shared, plan.roots.size(), all_roots);
  if (plan.has_cuda_sources()) {
    if (!nvcc) {
      client::fail("it has CUDA sources, and no flags for them. Load it with CUDA.");
    }
    cuda = plan_nvcc(session, plan, *nvcc);
    give_roots(cuda, shared, plan.roots.size(), all_roots);
    label += " and " + cuda.label;
  }
  // Inputs go by the roots' numbers, so a record is void where there are more or fewer.
  for (ExtensionCompiler* compiler : {&cxx, &cuda}) {
    compiler->fingerprint =
        cache::Digest::of(compiler->fingerprint.hex() + std::to_string(compiler->roots.size()));
  }
  std::string parts = cxx.fingerprint.hex() + cuda.fingerprint.hex();
  for (const std::string& library : plan.link.libraries) {
    const std::string path = find_library(library, plan.library_dirs + cuda_library_dirs);
    parts += is_shared(path) ? library_identity(path).hex() : "";
  }
  fingerprint = cache::Digest::of(parts);
}

}  // namespace opkiln::daemon
