// Where the parts of this opkiln are. A wheel, a build tree and a system prefix share one layout.
#pragma once

#include <string>

namespace opkiln::client {

struct Installation {
  std::string prefix;

  std::string command() const { return prefix + "/bin/opkiln"; }
  std::string worker() const { return prefix + "/libexec/opkiln/opkiln-worker"; }
  std::string launcher() const { return prefix + "/libexec/opkiln/opkiln-cc"; }
  std::string nvrtc_runner() const { return prefix + "/libexec/opkiln/opkiln-nvrtc"; }
  std::string aws_helper() const { return prefix + "/share/opkiln/aws_settings.py"; }
  std::string built_in_ops() const { return prefix + "/share/opkiln/kernels"; }
  std::string op_include_dir() const { return built_in_ops() + "/include"; }
  std::string clang_resource_dir() const { return prefix + "/share/opkiln/clang"; }
};

// Found from the file that holds this code.
const Installation& installation();

}  // namespace opkiln::client
