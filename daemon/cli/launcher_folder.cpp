#include "daemon/cli/launcher_folder.hpp"

#include "base/file.hpp"
#include "base/file_stamps.hpp"
#include "client/protocol/installation.hpp"
#include "client/protocol/jits.hpp"
#include "client/protocol/launchers.hpp"
#include "daemon/recipes/jit/absent_compilers.hpp"
#include "daemon/toolchain/cuda/link_folder.hpp"
#include "daemon/toolchain/cuda/toolkits.hpp"
#include "daemon/toolchain/cuda/view.hpp"

namespace opkiln::daemon {
namespace {

Words names_in(const std::string& folder) { return transformed(paths_in(folder), name_of); }

// As "g++-12" or "x86_64-linux-gnu-gcc", but not "gcc-ar".
bool is_compiler_name(std::string name) {
  if (const size_t dash = name.find_last_not_of("0123456789."); dash + 1 < name.size()) {
    name.erase(name[dash] == '-' ? dash : name.size());
  }
  const Words drivers{"cc", "c++", "gcc", "g++", "clang", "clang++"};
  return std::ranges::count(drivers, name.substr(name.rfind('-') + 1)) > 0 &&
         !name.starts_with("opkiln");
}

// What a library may need when a program is linked with it. Under these names a stub could be
// loaded, so only the linker is told of the folder.
void add_linker_links(Links& links, const std::string& libraries) {
  for (const std::string name : {"libcuda.so", "libnvidia-ml.so"}) {
    if (const std::string stub = fmt::format("{}/stubs/{}", libraries, name); file_stamp(stub)) {
      links["linker/" + name + ".1"] = stub;
    }
  }
  // No others, since the linker itself would load them.
  constexpr std::array k_stems{"libcudart", "libcublas", "libcus", "libcurand", "libcuf",
                               "libcudnn",  "libnccl",   "libnpp", "libnv"};
  for (const std::string& path : paths_in(libraries)) {
    const std::string name = name_of(path);
    if (contains(name, ".so.") &&
        std::ranges::any_of(k_stems, [&](const char* stem) { return name.starts_with(stem); })) {
      links.try_emplace("linker/" + name, path);
    }
  }
}

void add_toolkit_links(Links& links, const std::string& home, const std::string& launcher) {
  for (const std::string folder : {"", "bin/"}) {
    for (const std::string& name : names_in(home + "/" + folder)) {
      links[folder + name] = fmt::format("{}/{}{}", home, folder, name);
    }
  }
  links.erase("bin");
  // Builds resolve nvcc's path, and then run that or take its folder for the toolkit.
  links["launcher"] = launcher;
  links["bin/nvcc"] = "#!launcher";
  links["compilers/nvcc"] = "../bin/nvcc";
  links["real/nvcc"] = home + "/bin/nvcc";
  add_linker_links(links, home + "/lib64");
}

// All that compile through the launcher need one of these.
bool has_jit_library(const client::Caller& caller) {
  return std::ranges::any_of(caller.package_dirs, [](const std::string& folder) {
    return is_present(folder + "/tvm_ffi") || is_present(folder + "/deep_gemm");
  });
}

// Programs take a compiler on PATH for a promise, so there is one only if the cache has its work.
void add_absent_compilers(Links& links, const client::Caller& caller, const std::string& launcher) {
  const Words missing = filtered(Words{"nvcc", "c++", "g++", "cc", "gcc"},
                                 [&](auto& name) { return !links.contains("compilers/" + name); });
  if (missing.empty() || !has_jit_library(caller)) {
    return;
  }
  Session session(caller, Purpose::serve);
  Builder builder(session.settings.cache_dir, [](const std::string&) {});
  if (!has_compilers_answers(builder, session, "nvcc")) {
    return;
  }
  for (const std::string& name : missing) {
    if (name == "nvcc") {  // A runtime image keeps its libraries there.
      add_toolkit_links(
          links, variable(caller.environment, "CUDA_HOME").value_or("/usr/local/cuda"), launcher);
      links.erase("real/nvcc");
    } else if (!has_compilers_answers(builder, session, name)) {
      return;
    }
    links["compilers/" + name] = links["absent/" + name] = launcher;
  }
}

}  // namespace

Environment with_launchers(const client::Caller& caller) {
  const std::string launcher = client::installation().launcher();
  const std::string search = program_path(caller.environment);
  Links links;
  for (const std::string& folder : split(search, ":")) {
    for (const std::string& name : names_in(folder)) {
      if (is_compiler_name(name) && !caller.program(name).empty()) {
        links["compilers/" + name] = launcher;
      }
    }
  }
  Environment redirected;  // To what follows the folder's path.
  for (const char* name : {"CC", "CXX"}) {
    const std::string value = variable(caller.environment, name).value_or("");
    const std::string first = value.substr(0, value.find(' '));
    const std::string link = name_of(first);
    if (first.starts_with('/') && is_compiler_name(link) && file_stamp(first) &&
        links.try_emplace("real/" + link, first).first->second == first) {
      links["named/" + link] = launcher;
      redirected[name] = "/named/" + link + value.substr(first.size());
    }
  }
  const auto toolkit = toolkit_for_builds(caller);
  if (toolkit && toolkit->nvcc.path.ends_with("/bin/nvcc")) {
    add_toolkit_links(links, toolkit_view(toolkit->nvcc, caller), launcher);
  }
  client::Caller job = caller;
  Environment& environment = job.environment;
  const int cuda =
      toolkit ? toolkit->nvcc.version : cuda_of(client::find_torch(caller.package_dirs));
  environment[client::k_cuda_major_variable] = std::to_string(cuda / 1000);
  if (!toolkit && !environment.contains(client::k_journal_variable)) {
    add_absent_compilers(links, job, launcher);
  }
  if (links.contains("bin/nvcc")) {
    redirected["CUDA_HOME"] = "";
  }
  environment[client::k_run_variable] = unique_token();
  // The GPUs are part of the name because ninja compiles again only when a command changes.
  const std::string gpus = variable(caller.environment, client::k_gpus_variable).value_or("");
  const std::string folder =
      links.empty() ? "" : folder_of_links(caller, client::k_launcher_folders, links, gpus);
  if (folder.empty()) {
    return environment;
  }
  for (const auto& [name, rest] : redirected) {
    if (const auto earlier = variable(environment, name)) {
      environment[std::string(client::k_earlier_prefix) + name] = *earlier;
    }
    environment[name] = folder + rest;
  }
  environment["PATH"] = folder + "/compilers:" + search;
  // In front of the launcher, these would take it for the compiler, and miss its fixes.
  environment["CCACHE_DISABLE"] = environment["TORCH_NO_COMPILER_WRAPPER"] = "1";
  return environment;
}

}  // namespace opkiln::daemon
