// What an installed torch was built as, read from its version.py: an import takes seconds.
#pragma once

#include "base/text.hpp"

namespace opkiln::client {

struct TorchBuild {
  std::string folder;
  std::string version;  // "2.9.0+cu128"
  std::string cuda;     // "12.8"; empty in a build for the CPU or for ROCm.
  std::string commit;
};

// All but `folder` is empty if there is no torch in it.
TorchBuild read_torch_build(const std::string& folder);

// The first one in these import folders.
std::optional<TorchBuild> find_torch(const Words& package_dirs);

}  // namespace opkiln::client
