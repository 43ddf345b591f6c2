// A copy of an op's device sources and their headers. A handle keeps one, so that a kernel that is
// first used hours later is still built from what was loaded.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "daemon/op/description.hpp"

namespace opkiln::daemon {

// Paths are relative, and keep the files' positions among each other.
struct Snapshot {
  std::string identity;  // Of the contents and options, whatever folders they came from.
  std::map<std::string, std::string> files;
  std::vector<std::string> sources;
  std::vector<std::string> include_dirs;
  std::vector<std::string> forced_includes;
};

// What LoadedOp::device_sources holds.
struct DeviceSources {
  std::string name;
  bool built_in = false;
  bool needs_nvcc = false;
  std::vector<std::string> flags;
  std::vector<std::string> defines;
  std::string snapshot;  // Encoded.

  // The load's encoded OpSpec and its directory, by which a later kernel is named to prewarm.
  std::string spec;
  std::string directory;
};

// Sets `unrepeatable` if a header is no longer as `inputs` has it.
Snapshot take_snapshot(const SourceSet& set, const std::vector<Input>& inputs,
                       std::string& unrepeatable);

void unpack_snapshot(const Snapshot& snapshot, const std::string& folder);

// Snapshots are stored as artifacts: a change to one needs a new k_key_version.
std::string encode(const Snapshot& snapshot);
std::string encode(const DeviceSources& sources);
Snapshot decode_snapshot(std::string_view bytes);
DeviceSources decode_device_sources(std::string_view bytes);

}  // namespace opkiln::daemon
