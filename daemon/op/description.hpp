// An op as a name, a file, inline text or op.toml describes it, with the caller's options added.
#pragma once

#include <string>
#include <vector>

#include "client/caller.hpp"
#include "client/requests.hpp"
#include "daemon/inputs/compile_options.hpp"
#include "daemon/inputs/include_walk.hpp"

namespace opkiln::daemon {

// An op's host sources, or its device sources.
struct SourceSet {
  std::vector<Source> sources;  // Read once, so that what is keyed is what is compiled.
  Roots roots;
  CompileOptions options;

  Key key(std::string_view kind) const;
  std::string folders() const;
  std::vector<std::string> preprocessor_arguments() const;
};

struct OpDescription {
  std::string name;
  bool built_in = false;
  std::string compiler = "auto";
  SourceSet host;
  SourceSet device;
  std::vector<std::string> variants;  // As op.toml writes them, with their braces.
};

std::vector<std::string> built_in_ops();

// Whether it is a bare name, not a path.
bool names_built_in(const client::OpSpec& spec);

OpDescription describe_op(const client::OpSpec& spec, const client::Caller& caller);

}  // namespace opkiln::daemon
