// Where a caller's machine may keep NVRTC, nvcc and CUDA's headers.
#pragma once

#include <string>
#include <vector>

#include "client/caller.hpp"

namespace opkiln::daemon {

struct CudaPlace {
  std::string path;
  std::string origin;
};

// Each list has the caller's own environment first and the system last.
struct CudaPlaces {
  std::vector<CudaPlace> library_dirs;
  std::vector<CudaPlace> programs;
  std::vector<std::string> roots;  // Folders that may have an include folder.
};

CudaPlaces cuda_places(const client::Caller& caller);

// The paths of the entries of `folder` whose names start with "libnvrtc" or "cuda", last name
// first.
std::vector<std::string> cuda_entries(const std::string& folder);

// The include folders of that version of CUDA: those beside `compiler`, else any in `roots`.
std::vector<std::string> cuda_headers(const std::string& compiler, int version,
                                      const std::vector<std::string>& roots);

}  // namespace opkiln::daemon
