// A torch extension, as torch.utils.cpp_extension would build it.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "client/requests.hpp"

namespace opkiln::client {

// Complete in itself: building it takes no Python. Paths are absolute, and an empty string means
// none.
struct ExtensionSpec {
  std::string name;
  std::string directory;  // Where relative paths in flags start. It need not exist.
  std::vector<std::string> sources;
  std::map<std::string, std::string> texts;  // Those of `sources` that are no files, by path.

  // torch's flags and the user's, a word each, without the folders that are named below.
  std::vector<std::string> cflags;
  std::vector<std::string> cuda_cflags;  // With the GPU architectures. Empty without CUDA.
  std::vector<std::string> ldflags;      // Without -shared, the result is a program.

  std::string torch_dir;                    // The package's folder.
  std::vector<std::string> torch_includes;  // Relative to it.
  std::string python_include;
  std::string python_abi;  // ".cpython-311-x86_64-linux-gnu.so"
  std::string cuda_home;   // With neither this nor `nvcc`, the nearest nvcc is taken.
  std::string nvcc;
};

struct BuiltExtension {
  std::string bytes;
  std::string digest;
};

BuiltExtension request_extension(const ExtensionSpec& spec, const Interrupted& interrupted);

}  // namespace opkiln::client
