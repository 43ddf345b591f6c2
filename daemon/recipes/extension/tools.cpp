#include "daemon/recipes/extension/tools.hpp"

#include "base/file.hpp"
#include "base/file_stamps.hpp"
#include "client/protocol/arch.hpp"
#include "daemon/toolchain/cuda/toolkits.hpp"
#include "daemon/toolchain/cuda/view.hpp"
#include "daemon/toolchain/flag_fixes.hpp"
#include "daemon/toolchain/libraries.hpp"
#include "daemon/toolchain/target_fixes.hpp"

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
      const Words inner = split(flag.substr(k_host_flags.size()), ", ");
      for (const std::string& word : spell_out_native(session, plan, command, inner)) {
        spelled.push_back(std::string(k_host_flags) + word);
      }
    } else if (flag != "-mtune=native") {
      spelled.push_back(flag);
    }
  }
  return spelled;
}

struct ChosenToolkit {
  std::optional<CudaInstall> nvcc;
  bool takes_cuda_home = true;  // Whether the headers of the spec's come before nvcc's own.
  std::string warning;
};

// The nvcc of the spec's CUDA_HOME, else the nearest.
std::string usual_nvcc(const Session& session, const ExtensionPlan& plan) {
  const std::string at_home = plan.spec.cuda_home + "/bin/nvcc";
  if (!plan.spec.cuda_home.empty() && file_stamp(at_home)) {
    return at_home;
  }
  const std::vector<Toolkit> found = find_toolkits(session.caller);
  const auto usable = std::ranges::find(found, "", &Toolkit::problem);
  return found.empty() ? "" : (usable == found.end() ? found.front() : *usable).nvcc.path;
}

ChosenToolkit toolkit_for_extension(const Session& session, const ExtensionPlan& plan) {
  const int wanted = cuda_of(client::read_torch_build(plan.spec.torch_dir));
  const std::string named = session.settings.nvcc.empty() ? plan.spec.nvcc : session.settings.nvcc;
  const std::string usual = named.empty() ? usual_nvcc(session, plan) : named;
  const auto toolkit = choose_toolkit(session.caller, {wanted, named, usual, usual});
  if (!toolkit || !toolkit->problem.empty()) {
    if (std::ranges::any_of(plan.sets, is_cuda)) {
      fail("it has CUDA sources, and no nvcc was found. Run `opkiln toolkit install`.{}",
           toolkit ? fmt::format(" {} cannot be used: {}.", toolkit->nvcc.path, toolkit->problem)
                   : "");
    }
    return {};
  }
  const bool is_usual = real_path(session.caller.program(usual)) == real_path(toolkit->nvcc.path);
  ChosenToolkit chosen{toolkit->nvcc, is_usual && session.settings.nvcc.empty()};
  if (wanted != 0 && !toolkit->suits(wanted)) {
    chosen.warning = fmt::format(
        "{} is built by {}, but torch is for CUDA {}, so it may not load and is not published. {}",
        plan.spec.name, toolkit->nvcc.label(), cuda_version_name(wanted),
        named.empty() ? "Run `opkiln toolkit install`." : "Unset OPKILN_NVCC and PYTORCH_NVCC.");
  }
  return chosen;
}

// With links resolved, as nvcc reaches the same folders by other names.
Words cuda_include_dirs(const ExtensionPlan& plan, const ChosenToolkit& toolkit) {
  Words folders = toolkit.nvcc ? toolkit.nvcc->include_dirs : Words{};
  if (!plan.spec.cuda_home.empty() && (!toolkit.nvcc || toolkit.takes_cuda_home)) {
    folders.insert(folders.begin(), plan.spec.cuda_home + "/include");
  }
  Words real;
  for (const std::string& folder : folders) {
    // As a flag, /usr/include would break the C++ library's #include_next.
    const std::string path = without_view(real_path(folder));
    if (!path.empty() && path != "/usr/include" && std::ranges::count(real, path) == 0) {
      real.push_back(path);
    }
  }
  return real;
}

Toolchain find_cxx(const Session& session, const ExtensionPlan& plan, const Words& flags) {
  const Words command = system_compiler_command(session.caller);
  if (command.empty()) {
    fail("it needs a C++ compiler, and {} was not found. Install g++, or set CXX.",
         variable(session.caller.environment, "CXX").value_or("c++"));
  }
  return system_toolchain(session, command, spell_out_native(session, plan, command, flags));
}

// NVIDIA's wheels have their libraries only under versioned names.
Words link_flags(const ExtensionPlan& plan, const std::optional<CudaInstall>& nvcc,
                 const Words& folders) {
  Words flags = plan.spec.ldflags;
  if (nvcc && find_library("cudart", plan.library_dirs + folders).empty()) {
    const int major = nvcc->version / 1000;
    std::ranges::replace(flags, std::string("-lcudart"),
                         fmt::format("-l:libcudart.so.{}{}", major, major == 11 ? ".0" : ""));
  }
  std::ranges::for_each(folders,
                        [&](const std::string& folder) { flags.push_back("-L" + folder); });
  return flags;
}

// The order of objects can matter, as to static constructors. So a machine that can link keeps it.
cache::Digest link_fingerprint(const ExtensionPlan& plan, const ExtensionTools& tools,
                               const Words& cuda_dirs) {
  std::string parts = tools.cxx.fingerprint.hex() + tools.cuda.fingerprint.hex();
  for (const std::string& library : plan.link.libraries) {
    const std::string path = find_library(library, plan.library_dirs + cuda_dirs);
    parts += is_shared(path) ? library_identity(path).hex() : "";
  }
  return cache::Digest::of(parts +
                           (std::ranges::is_sorted(plan.link_order) ? "" : pack(plan.link_order)));
}

}  // namespace

ExtensionTools find_extension_tools(const Session& session, ExtensionPlan& plan) {
  Words cxx_flags = plan.cxx.flags;
  ExtensionTools tools;
  if (!std::ranges::all_of(plan.sets, is_cuda)) {
    tools.notices.push_back(raise_standard(cxx_flags, Dialect::gnu, plan.roots));
  }
  tools.cxx = find_cxx(session, plan, cxx_flags);
  Roots shared{{plan.spec.python_include, Root::system}};
  std::optional<CudaInstall> nvcc;
  Words cuda_library_dirs;
  if (!plan.spec.cuda_cflags.empty()) {
    const ChosenToolkit toolkit = toolkit_for_extension(session, plan);
    nvcc = toolkit.nvcc;
    tools.notices.push_back(toolkit.warning);
    tools.misfits_torch = !toolkit.warning.empty();
    for (const std::string& folder : cuda_include_dirs(plan, toolkit)) {
      shared.push_back({folder, Root::system});
      append(cuda_library_dirs, {folder + "/../lib64", folder + "/../lib"});
    }
  }
  if (std::ranges::any_of(plan.sets, is_cuda)) {
    if (!nvcc) {
      fail("it has CUDA sources, and no flags for them. Load it with CUDA.");
    }
    const Words named = plan.host_compiler.empty() ? Words{} : Words{"-ccbin", plan.host_compiler};
    tools.cuda = nvcc_toolchain(session, *nvcc, plan.cuda.flags + named);
    tools.cuda_flags = spell_out_native(session, plan, tools.cuda.command, plan.cuda.flags);
    append(tools.notices, {raise_standard(tools.cuda_flags, Dialect::nvcc, plan.roots),
                           drop_refused_targets(tools.cuda_flags, *nvcc)});
  }
  const auto numbered = [&](Roots roots) {
    std::ranges::transform(roots, roots.begin(),
                           [&](const Root& root) { return plan.number(root); });
    return roots;
  };
  shared = numbered(shared);
  for (Toolchain* each : {&tools.cxx, &tools.cuda}) {
    each->roots = each->command.empty() ? Roots() : shared + numbered(each->roots);
    // Inputs go by the roots' numbers, so a record is void where there are more or fewer.
    each->fingerprint =
        cache::Digest::of(each->fingerprint.hex() + std::to_string(each->roots.size()));
  }
  tools.linker = tools.cxx;
  tools.linker.label += tools.cuda.cuda ? " and " + tools.cuda.label : "";
  tools.linker.fingerprint = link_fingerprint(plan, tools, cuda_library_dirs);
  tools.linker.library_dirs = cuda_library_dirs + tools.cxx.library_dirs;
  tools.link_flags = link_flags(plan, nvcc, cuda_library_dirs);
  if (nvcc && std::ranges::count(plan.link.libraries, "cuda") > 0) {
    tools.link_flags.push_back("-L" + toolkit_home(*nvcc) + "/lib64/stubs");
  }
  std::erase(tools.notices, "");
  return tools;
}

}  // namespace opkiln::daemon
