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

// The paths of the entries of `folder` whose names start with "libnvrtc" or "cuda", last name
// first.
Words cuda_entries(const std::string& folder);

// The include folders of that version of CUDA: those beside `compiler`, else any in `roots`.
Words cuda_headers(const std::string& compiler, int version, const Words& roots);

}  // namespace opkiln::daemon
