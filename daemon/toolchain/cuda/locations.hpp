// Where a caller's machine may keep NVRTC, nvcc and CUDA's headers.
#pragma once

#include <string>
#include <vector>

#include "client/protocol/caller.hpp"

namespace opkiln::daemon {

struct CudaLocation {
  std::string path;
  std::string origin;
};

// Each list has the caller's own environment first and the system last.
struct CudaLocations {
  std::vector<CudaLocation> library_dirs;
  std::vector<CudaLocation> programs;
  Words roots;  // Folders that may have an include folder.
};

CudaLocations cuda_locations(const client::Caller& caller);

// Where `opkiln toolkit install` puts "cuda-13.2" and "gxx-11". Empty for a caller with no home.
std::string toolkits_dir(const client::Caller& caller);

// The entries of that folder whose names start with `kind`, last name first.
Words installed_tools(const client::Caller& caller, const std::string& kind);

// The paths of the entries of `folder` whose names start with "libnvrtc", "cuda" or "gxx-", last
// name first.
Words cuda_entries(const std::string& folder);

// The include folders of that version of CUDA: those beside `compiler`, else any in `roots`.
Words cuda_headers(const std::string& compiler, int version, const Words& roots);

}  // namespace opkiln::daemon
