// Runs NVRTC, in a process of its own, or nvcc.
#pragma once

#include <string>
#include <vector>

#include "client/error.hpp"
#include "daemon/cuda/toolchain.hpp"

namespace opkiln::daemon {

struct CudaJob {
  std::string directory;  // Private, and the compiler's working directory.
  std::string source;     // Like the include folders, relative to `directory`.
  std::vector<std::string> include_dirs;
  std::vector<std::string> forced_includes;
  std::vector<std::string> flags;    // With -D. The standard and the target are not among them.
  std::vector<std::string> kernels;  // "scale", or "fill<float,4>", which is then instantiated.
  client::Environment environment;
  client::Seconds timeout{60};
};

struct CudaImage {
  std::string bytes;  // A cubin, or PTX with its final NUL.
  // Of CudaJob::kernels. Clang's may differ: int64_t is `long long` to NVRTC, and nvcc names
  // anonymous namespaces in its own way.
  std::vector<std::string> symbols;
  std::vector<std::string> files_read;  // Only nvcc tells.
};

// NVRTC failed for want of the C++ library, or inside one of the toolkit's headers.
class NeedsNvcc : public client::Error {
 public:
  explicit NeedsNvcc(const std::string& message) : Error(client::ErrorKind::failure, message) {}
};

// Throws client::Error with the compiler's own message.
CudaImage compile_cuda(const CudaPlan& plan, const CudaJob& job);

}  // namespace opkiln::daemon
