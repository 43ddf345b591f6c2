#include "daemon/toolchain/cuda/view.hpp"

#include "base/file.hpp"
#include "client/protocol/arch.hpp"
#include "daemon/toolchain/cuda/link_folder.hpp"
#include "daemon/toolchain/cuda/locations.hpp"
#include "daemon/toolchain/cuda/toolkits.hpp"

namespace opkiln::daemon {
namespace {

constexpr std::string_view k_view_folders = "/opkiln/toolkit-views/v1/";

// They are released apart from CUDA, so two torches of one CUDA version have different ones. Each
// has the folder of its wheel, and what the names of its files start with.
constexpr std::pair<const char*, const char*> k_torch_libraries[] = {
    {"cudnn", "cudnn"}, {"nccl", "nccl"}, {"nvshmem", "nvshmem"}, {"cusparselt", "cusparseLt"}};

// A name that is taken stays as it is.
void link_entries(Links& links, const std::string& place, const std::string& folder) {
  for (const std::string& path : paths_in(folder)) {
    if (!name_of(path).starts_with("__init__.") && name_of(path) != "__pycache__") {
      links.try_emplace(place + name_of(path), path);
    }
  }
}

void link_libraries(Links& links, const std::string& folder) {
  link_entries(links, "lib64/stubs/", folder + "/stubs");
  link_entries(links, "lib64/", folder);
  links.erase("lib64/stubs");
  // The linker needs a library's plain name, which wheels lack, and the loader its versioned one.
  for (const std::string& path : paths_in(folder)) {
    const std::string real = real_path(path);
    const std::string name = name_of(real);
    if (const size_t end = name.find(".so."); name.starts_with("lib") && end != name.npos) {
      links.try_emplace("lib64/" + name.substr(0, end) + ".so", real);
      links.try_emplace("lib64/" + name, real);
    }
  }
}

void link_files_of(Links& links, const std::string& root) {
  link_entries(links, "bin/", root + "/bin");
  link_entries(links, "include/", root + "/include");
  link_libraries(links, root + (is_present(root + "/lib64") ? "/lib64" : "/lib"));
}

Links links_to_toolkit(const std::string& home) {
  Links links;
  if (home == "/usr") {
    // Compilers search it anyway, and must not meet the C library's headers in another place.
    link_entries(links, "include/", "/usr/include");
    std::erase_if(links, [](auto& link) { return !link.first.starts_with("include/cu"); });
    link_entries(links, "bin/", "/usr/bin");
  } else {
    link_entries(links, "", home);
    link_files_of(links, home);
  }
  // Where this folder exists, nvcc looks there.
  for (const std::string& target : paths_in(home + "/targets")) {
    const std::string place = "targets/" + name_of(target) + "/";
    link_entries(links, place, target);
    for (const std::string name : {"bin", "include", "lib", "lib64"}) {
      links[place + name] = "../../" + name;
    }
  }
  for (const char* name : {"bin", "include", "lib64", "targets"}) {
    links.erase(name);
  }
  links["lib"] = "lib64";
  links["toolkit"] = home;
  return links;
}

}  // namespace

std::string toolkit_view(const CudaInstall& nvcc, const client::Caller& caller) {
  std::string home = toolkit_home(nvcc);
  const std::optional<client::TorchBuild> torch = client::find_torch(caller.package_dirs);
  const bool suits_torch = torch && cuda_of(torch) / 1000 == nvcc.version / 1000;
  const Links own = links_to_toolkit(home);
  Links links = own;
  for (const auto& [package, stem] : k_torch_libraries) {
    const std::string root = suits_torch ? parent_of(torch->folder) + "/nvidia/" + package : "";
    if (!root.empty() && is_present(root + "/include")) {
      const std::string header = std::string("include/") + stem;
      const std::string library = std::string("lib64/lib") + stem;
      std::erase_if(links, [&](auto& link) {
        return link.first.starts_with(header) || link.first.starts_with(library);
      });
      link_files_of(links, root);
    }
  }
  if (suits_torch) {
    link_files_of(links, parent_of(torch->folder) + "/nvidia/nvjitlink");  // cuSPARSE needs it.
  }
  if (const std::string folder = toolkits_dir(caller); !folder.empty()) {
    link_files_of(links, folder + "/tools-" + cuda_version_name(nvcc.version));
  }
  const std::string view = links == own ? "" : folder_of_links(caller, k_view_folders, links);
  return view.empty() ? home : view;
}

bool is_in_view(const std::string& nvcc) { return contains(nvcc, k_view_folders); }

std::string without_view(const std::string& folder) {
  return contains(folder, k_view_folders) ? real_path(parent_of(folder) + "/toolkit/include")
                                          : folder;
}

}  // namespace opkiln::daemon
