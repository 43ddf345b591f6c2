#include "daemon/toolchain/cuda/discovery.hpp"

#include <algorithm>
#include <cstdio>
#include <set>
#include <sstream>

#include "base/error.hpp"
#include "base/file.hpp"
#include "base/file_stamps.hpp"
#include "base/process.hpp"
#include "base/text.hpp"
#include "client/protocol/arch.hpp"
#include "client/protocol/installation.hpp"
#include "daemon/toolchain/cuda/locations.hpp"
#include "daemon/toolchain/cuda/nvcc_host.hpp"

namespace opkiln::daemon {
namespace {

constexpr int k_oldest_cuda = 10020;

// A program that fails to answer is asked again next time, since the cause may have passed.
std::string answer_of(const Command& command) {
  Outcome outcome = run(command);
  outcome.output = trimmed_end(outcome.output, "\n");
  if (outcome.status != 0) {
    fail("it does not run: {}", outcome.output.substr(0, 400));
  }
  return outcome.output;
}

// Only with libnvrtc's own builtins beside it. Any others would be of another version.
std::string builtins_of(const CudaInstall& nvrtc) {
  const std::string versioned = ".so." + cuda_version_name(nvrtc.version);
  const bool opens_unversioned = nvrtc.version < 11010;
  for (const std::string& path : cuda_entries(parent_of(nvrtc.path))) {
    const std::string name = name_of(path);
    if (opens_unversioned ? name == "libnvrtc-builtins.so"
                          : name.starts_with("libnvrtc-builtins") && name.ends_with(versioned) &&
                                name.find(".alt.") == std::string::npos) {
      return path;
    }
  }
  fail("libnvrtc-builtins{} is not beside it. Reinstall the package that it came with.",
       opens_unversioned ? ".so" : versioned);
}

void probe_nvrtc(CudaInstall& nvrtc) {
  static FileMemo<std::string> memo;
  std::istringstream numbers(memo.of_files({nvrtc.path, parent_of(nvrtc.path)}, [&] {
    return answer_of({{client::installation().nvrtc_runner(), "describe", nvrtc.path},
                      nvrtc_environment(nvrtc.path),
                      "/"});
  }));
  numbers >> nvrtc.version;
  for (int capability = 0; numbers >> capability;) {
    nvrtc.capabilities.push_back(capability);
  }
  nvrtc.builtins = builtins_of(nvrtc);
}

// Before --list-gpu-arch, the help text lists them as 'compute_30','compute_32' and so on.
std::vector<int> nvcc_capabilities(const std::string& nvcc, const Environment& variables) {
  Outcome listing = run({{nvcc, "--list-gpu-arch"}, variables, "/"});
  if (listing.status != 0) {
    listing.output = answer_of({{nvcc, "--help"}, variables, "/"});
  }
  std::set<int> capabilities;
  for (const std::string& word : split(listing.output, " \n'")) {
    if (const std::optional<Arch> arch = parse_target(word); arch && arch->ptx) {
      capabilities.insert(arch->capability);
    }
  }
  return {capabilities.begin(), capabilities.end()};
}

void probe_nvcc(CudaInstall& nvcc, const Environment& variables) {
  static FileMemo<std::pair<int, std::vector<int>>> memo;
  std::tie(nvcc.version, nvcc.capabilities) = memo.of_files({nvcc.path}, [&] {
    const std::string banner = answer_of({{nvcc.path, "--version"}, variables, "/"});
    const std::size_t release = std::min(banner.find("release "), banner.size());
    int major = 0;
    int minor = 0;
    if (std::sscanf(banner.c_str() + release, "release %2d.%2d", &major, &minor) != 2) {
      fail("its --version names no CUDA release");
    }
    return std::pair(major * 1000 + minor * 10, nvcc_capabilities(nvcc.path, variables));
  });
}

// nvcc finds its toolkit from its own path, so links to it are resolved. A link to another
// program, such as ccache, works only under the name nvcc.
std::string runnable_path(const std::string& path, CudaCompiler compiler) {
  const std::string real = real_path(path);
  return real.empty() || compiler == CudaCompiler::nvrtc || name_of(real) == "nvcc" ? real : path;
}

CudaCandidate examine(CudaInstall toolchain, const client::Caller& caller,
                      const CudaLocations& places) {
  try {
    if (toolchain.compiler == CudaCompiler::nvrtc) {
      probe_nvrtc(toolchain);
    } else {
      probe_nvcc(toolchain, without_nvcc_flags(caller.environment));
    }
  } catch (const Error& error) {
    return {toolchain, error.what()};
  }
  if (toolchain.version < k_oldest_cuda) {
    return {toolchain, "it is older than 10.2, the first that opkiln works with"};
  }
  if (toolchain.capabilities.empty()) {
    return {toolchain, "it builds for no GPU. Reinstall the package that it came with."};
  }
  std::ranges::sort(toolchain.capabilities);
  toolchain.include_dirs = cuda_headers(toolchain.path, toolchain.version, places.roots);
  return {toolchain, ""};
}

// libnvrtc.so.12, or libnvrtc-672ee683.so.11.2 in torch's older wheels.
std::vector<CudaLocation> nvrtc_files(const CudaLocations& places) {
  std::vector<CudaLocation> files;
  for (const CudaLocation& folder : places.library_dirs) {
    for (const std::string& path : cuda_entries(folder.path)) {
      const std::string_view name = std::string_view(path).substr(path.rfind('/') + 1);
      const auto holds = [&](const char* part) { return name.find(part) != name.npos; };
      if (name.starts_with("libnvrtc") && holds(".so") && !holds("builtins") && !holds(".alt.")) {
        files.push_back({path, folder.origin});
      }
    }
  }
  return files;
}

}  // namespace

std::string CudaInstall::label() const {
  const std::string name = compiler == CudaCompiler::nvrtc ? "NVRTC" : "nvcc";
  return version == 0 ? name : name + " " + cuda_version_name(version);
}

std::string nvrtc_libc_dir() { return client::installation().prefix + "/share/opkiln/nvrtc-libc"; }

Environment nvrtc_environment(const std::string& library) {
  return {{"LD_LIBRARY_PATH", parent_of(library)}};
}

std::vector<CudaCandidate> find_cuda_compilers(const client::Caller& caller,
                                               const client::Settings& settings,
                                               CudaCompiler compiler, bool is_required) {
  const bool is_nvrtc = compiler == CudaCompiler::nvrtc;
  const std::string& named = is_nvrtc ? settings.nvrtc : settings.nvcc;
  const std::string& other_named = is_nvrtc ? settings.nvcc : settings.nvrtc;
  if (named.empty() && !other_named.empty() && !is_required) {
    return {};
  }
  const CudaLocations places = cuda_locations(caller);
  if (!named.empty()) {
    const char* setting = is_nvrtc ? "OPKILN_NVRTC" : "OPKILN_NVCC";
    const std::string path = runnable_path(is_nvrtc ? named : caller.program(named), compiler);
    if (path.empty()) {
      return {{{compiler, named, 0, setting},
               is_nvrtc ? "there is no such file" : "there is no such program"}};
    }
    return {examine({compiler, path, 0, setting}, caller, places)};
  }

  std::vector<CudaCandidate> candidates;
  std::set<std::string> seen{""};
  for (const CudaLocation& place : is_nvrtc ? nvrtc_files(places) : places.programs) {
    if (const std::string path = runnable_path(place.path, compiler); seen.insert(path).second) {
      candidates.push_back(examine({compiler, path, 0, place.origin}, caller, places));
    }
  }
  return candidates;
}

}  // namespace opkiln::daemon
