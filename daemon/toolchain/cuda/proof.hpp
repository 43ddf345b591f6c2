// A proof is one compile and link of a kernel, by an nvcc with a host compiler. Its outcome is kept
// until one of the two, or the C library, changes.
#pragma once

#include "daemon/toolchain/cuda/plan.hpp"

namespace opkiln::daemon {

// Nothing if these two have not been tried. Else their first error, which is empty if they work.
std::optional<std::string> proof_failure(const std::string& nvcc, const std::string& compiler,
                                         const client::Caller& caller);

// The first error of a toolkit that has failed with every compiler, by a fault of its own.
std::string toolkit_proof_failure(const std::string& nvcc, const client::Caller& caller);

// Tries the host compilers that builds would get, in turn, until one works.
void prove(const CudaInstall& nvcc, const client::Caller& caller);

// Since the cause may have passed, as with a full disk.
void retry_failed_proofs(const CudaInstall& nvcc, const client::Caller& caller);

}  // namespace opkiln::daemon
