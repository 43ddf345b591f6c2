// An extension's sources and options, read once and sorted out. This takes no compiler.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "client/extension.hpp"
#include "daemon/host/cpu_target.hpp"
#include "daemon/op/description.hpp"

namespace opkiln::daemon {

// One source file. Its key says nothing of the others, so that it outlives their edits.
struct ExtensionUnit {
  SourceSet set;
  std::vector<std::uint16_t> root_numbers;  // Where each of its roots is among the plan's.
  bool is_cuda = false;
  bool is_inline = false;

  const Source& source() const { return set.sources.front(); }
  std::string path() const { return source().place.path(set.roots); }
};

struct ExtensionPlan {
  ExtensionPlan(const client::ExtensionSpec& described, const client::Caller& caller,
                const CpuTarget& cpu);

  bool has_cuda_sources() const;

  // The key of something that is compiled from `set`.
  Key key_of(const SourceSet& set, std::string_view kind) const;
  Key library_key() const;

  const client::ExtensionSpec& spec;
  const CpuTarget& target;
  std::vector<ExtensionUnit> units;
  Roots roots;  // Those of all units, in no order of search. torch's are there once.
  Roots torch_roots;
  CompileOptions cxx;
  CompileOptions cuda;
  std::string host_compiler;  // nvcc's, if the flags name one.
  CompileOptions link;
  std::vector<std::string> library_dirs;
  bool is_native = false;
  cache::Digest torch_build;
};

// Tells builds of a shared library apart without reading hundreds of megabytes.
cache::Digest library_identity(const std::string& path);

}  // namespace opkiln::daemon
