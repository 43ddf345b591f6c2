// An op as a name, a file, inline text or op.toml describes it, with the caller's options added.
#pragma once

#include "client/protocol/requests.hpp"
#include "daemon/toolchain/options.hpp"

namespace opkiln::daemon {

struct OpDescription {
  std::string name;
  bool built_in = false;
  std::string compiler = "auto";
  SourceSet host;
  SourceSet device{.options = CompileOptions(Dialect::nvcc)};
  Words variants;  // As op.toml writes them, with their braces.
};

Words built_in_ops();

// Whether it is a bare name, not a path.
bool names_built_in(const client::OpSpec& spec);

OpDescription describe_op(const client::OpSpec& spec, const client::Caller& caller);

}  // namespace opkiln::daemon
