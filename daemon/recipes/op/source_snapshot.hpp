// A copy of an op's device sources and their headers. A handle keeps one, so that a kernel that is
// first used hours later is still built from what was loaded.
#pragma once

#include "daemon/build/request.hpp"
#include "daemon/recipes/op/description.hpp"

namespace opkiln::daemon {

// Paths are relative, and keep the files' positions among each other.
struct SourceSnapshot {
  std::string identity;  // Of the contents and options, whatever folders they came from.
  std::map<std::string, std::string> files;
  Words sources;
  Words include_dirs;
  Words forced_includes;

  OPKILN_FIELDS(identity, files, sources, include_dirs, forced_includes)
};

// What LoadedOp::device_sources holds.
struct DeviceSources {
  std::string name;
  bool built_in = false;
  bool has_variables = false;
  bool needs_one_image = false;
  bool needs_nvcc = false;
  Words flags;
  Words defines;
  std::string unaccounted;
  std::string snapshot;  // Packed.

  // The load's spec and directory, by which a later kernel is named to prewarm.
  client::OpSpec spec;
  std::string directory;

  OPKILN_FIELDS(name, built_in, has_variables, needs_one_image, needs_nvcc, flags, defines,
                unaccounted, snapshot, spec, directory)
};

// Of the files among `inputs`, as they are now.
SourceSnapshot take_snapshot(const SourceSet& set, const std::vector<Input>& inputs);

void unpack_snapshot(const SourceSnapshot& snapshot, const std::string& folder);

}  // namespace opkiln::daemon
