// What a client asks of the daemon. These calls start it if need be, survive its death, work from
// any thread and after fork, and throw Error.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "client/signature.hpp"

namespace opkiln::client {

struct OpSpec {
  // A built-in's name, or the path of a source file or of a folder with op.toml. With `source`,
  // it is the name that the text gets, and its ending selects the language.
  std::string op;
  std::optional<std::string> source;
  std::map<std::string, std::string> defines;
  std::vector<std::string> include_dirs;
  std::vector<std::string> flags;
};

struct LoadedOp {
  std::string name;
  std::string library;  // A shared object whose digest was checked; empty without host code.
  std::string library_digest;
  std::vector<Function> functions;  // Host functions, kernels and kernel templates.
  std::string device_sources;       // Opaque. Every later kernel is built from exactly this.
};

struct GpuTarget {
  int capability = 0;  // 90 for 9.0, 121 for 12.1.
  int driver = 0;      // From cuDriverGetVersion: 12040 for CUDA 12.4.
};

struct LoadedKernels {
  std::string image;  // A cubin, or PTX with its final NUL, for cuModuleLoadData.
  std::vector<Function> kernels;
};

// Called about ten times a second while a reply is awaited. True ends the wait, with
// ErrorKind::interrupted. May be empty.
using Interrupted = std::function<bool()>;

LoadedOp request_op(const OpSpec& spec, const Interrupted& interrupted);

// An empty `instantiation` asks for all of the op's kernels that are not templates. Otherwise the
// reply has one kernel, however the name was spaced.
LoadedKernels request_kernels(std::string_view device_sources, std::string_view instantiation,
                              GpuTarget gpu, const Interrupted& interrupted);

}  // namespace opkiln::client
