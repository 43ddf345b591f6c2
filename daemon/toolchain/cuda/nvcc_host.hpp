// The C++ compiler that nvcc runs. nvcc refuses one that is newer than itself.
#pragma once

#include <string>

#include "daemon/toolchain/cuda/plan.hpp"

namespace opkiln::daemon {

// Read by nvcc or by its preprocessor. NVRTC is given no variable at all.
constexpr const char* k_nvcc_variables[] = {
    "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS",  "PTXAS_FLAGS",     "CUDAFE_FLAGS",  "INCLUDES",
    "SYSTEM_INCLUDES",    "CPLUS_INCLUDE_PATH", "GCC_EXEC_PREFIX", "COMPILER_PATH", "CPATH"};

// The path of the one that the user names, in `flags` or the environment, whatever nvcc thinks of
// it; else of the first that nvcc accepts. Throws Error, with nvcc's limit, if none will
// do.
std::string choose_host_compiler(const CudaInstall& nvcc, const client::Caller& caller,
                                 const Words& flags);

// Empty if nvcc supports that version of a host compiler, and else its own words. Throws Error if
// it fails for another cause.
std::string host_compiler_refusal(const std::string& nvcc, const std::string& compiler,
                                  const Environment& environment);

// Adds those that nvcc takes from its variables.
Words with_nvcc_flags(const Environment& environment, const Words& flags);

// For asking nvcc about itself, so that the answer depends on no user's flags.
Environment without_nvcc_flags(Environment environment);

// The programs and libraries that really do the work, behind any wrapper.
Words nvcc_companions(const CudaPlan& plan, const Environment& environment);

}  // namespace opkiln::daemon
