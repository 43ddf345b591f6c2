// The C++ compiler that nvcc runs. nvcc refuses one that is newer than itself.
#pragma once

#include <string>
#include <vector>

#include "daemon/cuda/toolchain.hpp"

namespace opkiln::daemon {

// The path of the one that the user names, in `flags` or the environment, whatever nvcc thinks of
// it; else of the first that nvcc accepts. Throws client::Error, with nvcc's limit, if none will
// do.
std::string choose_host_compiler(const CudaToolchain& nvcc, const client::Caller& caller,
                                 const std::vector<std::string>& flags);

// For asking nvcc about itself, so that the answer depends on no user's flags.
client::Environment without_nvcc_flags(client::Environment environment);

// The programs and libraries that really do the work, behind any wrapper.
std::vector<std::string> nvcc_companions(const CudaPlan& plan,
                                         const client::Environment& environment);

}  // namespace opkiln::daemon
