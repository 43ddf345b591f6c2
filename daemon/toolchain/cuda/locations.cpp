#include "daemon/toolchain/cuda/locations.hpp"

#include <elf.h>

#include <algorithm>
#include <cstring>
#include <fstream>

#include "base/file.hpp"
#include "base/file_stamps.hpp"
#include "base/text.hpp"
#include "client/protocol/folders.hpp"

namespace opkiln::daemon {
namespace {

std::string target_dir(const std::string& root) {
#if defined(__aarch64__)
  return root + "/targets/sbsa-linux";
#else
  return root + "/targets/x86_64-linux";
#endif
}

// Whether a toolkit or g++ in `folder` is for another kind of CPU than this program.
bool holds_foreign_tools(const std::string& folder) {
#if defined(__aarch64__)
  constexpr Elf64_Half k_machine = EM_AARCH64;
#else
  constexpr Elf64_Half k_machine = EM_X86_64;
#endif
  static FileMemo<bool> memo;
  return memo.of_files({folder}, [&] {
    return std::ranges::any_of(cuda_entries(folder), [](const std::string& tool) {
      Elf64_Ehdr header{};
      const char* program = name_of(tool).starts_with("gxx-") ? "/bin/g++" : "/bin/nvcc";
      const std::string start = head_of_file(tool + program, sizeof header);
      std::memcpy(&header, start.data(), start.size());
      return start.starts_with(ELFMAG) && header.e_machine != k_machine;
    });
  });
}

void add_toolkit(CudaLocations& places, const std::string& root, const std::string& origin) {
  if (std::ranges::count(places.roots, root) != 0 || !is_present(root)) {
    return;
  }
  for (const std::string& folder : {root + "/lib64", root + "/lib", target_dir(root) + "/lib"}) {
    places.library_dirs.push_back({folder, origin});
  }
  places.programs.push_back({root + "/bin/nvcc", origin});
  places.roots.push_back(root);
}

void add_packages(CudaLocations& places, const std::string& folder) {
  if (is_present(folder + "/nvidia")) {
    // From 13 on, the wheels of one major version unpack into one folder.
    add_toolkit(places, folder + "/nvidia/cu14", "pip wheel");
    add_toolkit(places, folder + "/nvidia/cu13", "pip wheel");
    places.library_dirs.push_back({folder + "/nvidia/cuda_nvrtc/lib", "pip wheel"});
    places.roots.push_back(folder + "/nvidia/cuda_runtime");
  }
  if (is_present(folder + "/torch")) {
    places.library_dirs.push_back({folder + "/torch/lib", "torch's lib folder"});
  }
}

// Relative folders are left out: the working directory must not choose a compiler.
Words folders_in(const client::Caller& caller, const char* name) {
  return filtered(split(variable(caller.environment, name).value_or(""), ":"),
                  [](auto& folder) { return folder.starts_with('/'); });
}

void add_search_paths(CudaLocations& places, const client::Caller& caller) {
  for (const std::string& folder : folders_in(caller, "LD_LIBRARY_PATH")) {
    places.library_dirs.push_back({folder, "LD_LIBRARY_PATH"});
  }
  for (const std::string& folder : folders_in(caller, "PATH")) {
    if (const std::string nvcc = folder + "/nvcc"; is_present(nvcc)) {
      places.programs.push_back({nvcc, "PATH"});
      add_toolkit(places, parent_of(parent_of(real_path(nvcc))), "PATH");
    }
  }
}

void add_system(CudaLocations& places, const client::Caller& caller) {
  add_toolkit(places, "/usr/local/cuda", "system");
  for (const char* parent : {"/usr/local", "/opt"}) {
    for (const std::string& root : cuda_entries(parent)) {
      add_toolkit(places, root, "system");
    }
  }
  places.library_dirs.push_back({"/usr/lib/" + caller.cpu.architecture + "-linux-gnu", "system"});
  add_toolkit(places, "/usr/local", "system");
  add_toolkit(places, "/usr", "system");
}

// The number that a header defines `macro` as; 0 if it does not.
int defined_number(const std::string& header, const std::string& macro) {
  static FileMemo<int> memo;  // Each header is asked about one macro.
  return memo.of_files({header}, [&] {
    std::ifstream file(header);
    for (std::string before, word; file >> word; before = word) {
      if (int number = 0; before == "#define" && word == macro && file >> number) {
        return number;
      }
    }
    return 0;
  });
}

Words headers_under(const std::string& root, int version) {
  for (const std::string& folder : {root + "/include", target_dir(root) + "/include"}) {
    if (defined_number(folder + "/cuda_runtime_api.h", "CUDART_VERSION") != version) {
      continue;
    }
    Words folders{folder};
    if (is_present(folder + "/cccl")) {
      folders.push_back(folder + "/cccl");
    }
    // Before 13 each wheel has its own folder, whose name is the same in all versions. CUB 1 came
    // with CUDA 11, and CUB 2 with 12.
    const std::string cccl = parent_of(root) + "/cuda_cccl/include";
    if (defined_number(cccl + "/cub/version.cuh", "CUB_VERSION") / 100000 + 10 == version / 1000 &&
        is_present(cccl)) {
      folders.push_back(cccl);
    }
    return folders;
  }
  return {};
}

}  // namespace

CudaLocations cuda_locations(const client::Caller& caller) {
  CudaLocations places;
  for (const std::string& folder : caller.package_dirs) {
    if (folder.starts_with('/')) {
      add_packages(places, folder);
    }
  }
  if (!caller.python_prefix.empty() && is_present(caller.python_prefix + "/conda-meta")) {
    add_toolkit(places, caller.python_prefix, "conda");
  }
  for (const char* name : {"CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH"}) {
    for (const std::string& root : folders_in(caller, name)) {
      add_toolkit(places, root, name);
    }
  }
  add_search_paths(places, caller);
  for (const std::string& root : installed_tools(caller, "cuda-")) {
    add_toolkit(places, root, "opkiln toolkit");
  }
  add_system(places, caller);
  return places;
}

std::string toolkits_dir(const client::Caller& caller) {
  const std::string data = client::xdg_dir(caller, "XDG_DATA_HOME", ".local/share");
  if (data.empty()) {
    return "";
  }
  // Nodes with two kinds of CPU may share a home folder. The second to come gets a subfolder.
  const std::string first = data + "/toolkits/v1";
  const std::string second = first + "/" + caller.cpu.architecture;
  return is_present(second) || holds_foreign_tools(first) ? second : first;
}

Words installed_tools(const client::Caller& caller, const std::string& kind) {
  const std::string folder = toolkits_dir(caller);
  return filtered(folder.empty() ? Words{} : cuda_entries(folder),
                  [&](auto& path) { return name_of(path).starts_with(kind); });
}

Words cuda_entries(const std::string& folder) {
  static FileMemo<Words> memo;
  return memo.of_files({folder}, [&] {
    Words paths = filtered(paths_in(folder), [](const std::string& path) {
      const std::string name = name_of(path);
      return name.starts_with("libnvrtc") || name.starts_with("cuda") || name.starts_with("gxx-");
    });
    std::ranges::sort(paths, std::greater());
    return paths;
  });
}

Words cuda_headers(const std::string& compiler, int version, const Words& roots) {
  const std::string own = parent_of(parent_of(compiler));
  Words without_cub;
  for (const std::string& root : Words{own, parent_of(own) + "/cuda_runtime"} + roots) {
    Words folders = headers_under(root, version);
    if (!folders.empty() && is_present(folders.back() + "/cub")) {
      return folders;
    }
    if (without_cub.empty()) {
      without_cub = std::move(folders);
    }
  }
  return without_cub;
}

}  // namespace opkiln::daemon
