// The libraries that run compilers while a job starts, and how to tell their commands from others.
#pragma once

#include "client/protocol/caller.hpp"

namespace opkiln::client {

// Set by `opkiln run`: the major version of the toolkit that the JITs find in CUDA_HOME.
constexpr const char* k_cuda_major_variable = "_OPKILN_CUDA_MAJOR";

struct JitLibrary {
  std::string_view name;
  std::string_view variable;   // Moves its workspace.
  std::string_view workspace;  // Below the home folder, unless it is moved.
  std::string_view headers;    // Part of their path, if it also compiles outside its workspace.

  std::string workspace_in(const Environment& environment) const;
};

constexpr JitLibrary k_jit_libraries[] = {
    {"flashinfer", "FLASHINFER_WORKSPACE_BASE", "/.cache/flashinfer", ""},
    {"sglang", "SGLANG_JIT_CACHE_DIR", "/.cache/sglang/jit", ""},
    {"tvm-ffi", "TVM_FFI_CACHE_DIR", "/.cache/tvm-ffi", ""},
    {"deepgemm", "DG_JIT_CACHE_DIR", "/.dj", "/deep_gemm/include"},
    {"tilelang", "TILELANG_CACHE_DIR", "/.tilelang/cache", "/tilelang/3rdparty/"}};

// Whether that word has nvcc write device code alone.
bool asks_for_device_image(const std::string& word);

// The name of the JIT whose command this is, or nothing. Beside those above, that is any package
// whose installed sources are compiled, and "nvcc" for device code from a temporary folder.
std::string jit_of(const Words& command, const Caller& caller);

// The environment's folder of packages, with its last slash, if `path` is in one.
std::string site_folder_of(std::string_view path);

}  // namespace opkiln::client
