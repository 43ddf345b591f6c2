#include "client/protocol/torch_build.hpp"

#include "base/file.hpp"
#include "base/file_stamps.hpp"

namespace opkiln::client {

TorchBuild read_torch_build(const std::string& folder) {
  std::map<std::string, std::string> values;
  for (const std::string& line : split(head_of_file(folder + "/version.py", 16384), "\n")) {
    // As in: cuda: Optional[str] = '12.8'
    if (const Words parts = split(line, "'\""); parts.size() > 1) {
      values[line.substr(0, line.find_first_of(" :="))] = parts[1];
    }
  }
  const Words cuda = split(values["cuda"], ".");
  return {folder, values["__version__"], cuda.size() < 2 ? "" : cuda[0] + "." + cuda[1],
          values["git_version"]};
}

std::optional<TorchBuild> find_torch(const Words& package_dirs) {
  for (const std::string& folder : package_dirs) {
    if (file_stamp(folder + "/torch/version.py")) {
      return read_torch_build(folder + "/torch");
    }
  }
  return std::nullopt;
}

}  // namespace opkiln::client
