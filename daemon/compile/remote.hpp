// Units that an executor runs on another machine. The node is not trusted to know this machine's
// files: its record is judged here like any other.
#pragma once

#include "daemon/compile/unit.hpp"

namespace opkiln::daemon {

// An include folder that a compiler searches by itself.
struct BuiltInFolder {
  std::string path;
  std::string real;

  OPKILN_FIELDS(path, real)
};

// A unit with all that it may read outside its toolchain.
struct RemoteJob {
  client::Caller caller;
  double timeout = 0;
  std::string toolchain;  // As toolchain_identity gives it for the sender.
  CompileUnit unit;
  std::string base;  // The folder that holds all the files. Empty stands for "/".
  std::map<std::string, std::string> files;
  Words folders;
  // Include folders that are the toolchain's under another name, with their real paths.
  std::map<std::string, std::string> aliases;
  // For a node that has the compilers at other paths.
  std::string host_compiler_digest;
  std::vector<BuiltInFolder> built_in_folders;

  OPKILN_FIELDS(caller, timeout, toolchain, unit, base, files, folders, aliases,
                host_compiler_digest, built_in_folders)
};

// Its layout must stay, so that any opkiln can tell that it is not the sender's.
struct RemoteRequest {
  std::string opkiln;
  std::string job;

  OPKILN_FIELDS(opkiln, job)
};

struct RemoteResult {
  std::string record;
  std::string artifact;

  OPKILN_FIELDS(record, artifact)
};

// These must be equal on the sender and the node. The second covers the compilers at the paths
// that the unit names, and what they make of any -march=native.
std::string opkiln_identity();
std::string toolchain_identity(const Session& session, const CompileUnit& unit);

// The program of $CXX, or nvcc's host compiler. Empty for NVRTC.
std::string host_compiler_of(const Toolchain& toolchain);

// Those of CUDA, and then of the host compiler.
std::vector<BuiltInFolder> built_in_folders(const Session& session, const Toolchain& toolchain);

// Links and the embedded Clang's work take less time than reaching a node.
inline bool can_run_remotely(const CompileUnit& unit) {
  return unit.kind == UnitKind::object || unit.kind == UnitKind::command ||
         unit.kind == UnitKind::image;
}

// As run_unit. Throws RunLocally for any failure, so that errors are always this machine's own.
Built run_remotely(const Session& session, const CompileUnit& unit, const ScratchDir& scratch);

}  // namespace opkiln::daemon
