// An extension's sources and options, read once and sorted out. This takes no compiler.
#pragma once

#include "client/protocol/requests.hpp"
#include "daemon/toolchain/cpu_target.hpp"
#include "daemon/toolchain/options.hpp"

namespace opkiln::daemon {

struct ExtensionPlan {
  // Folders list their files in any order, so the sources are keyed by name unless `keeps_order`.
  ExtensionPlan(const client::ExtensionSpec& described, const client::Caller& caller,
                const CpuTarget& cpu, bool keeps_order);

  // What all that is compiled for it depends on: torch, Python and the CPU.
  RequestKey surroundings() const;
  RequestKey library_key() const;

  // Gives the root the next of the numbers that the link's inputs go by.
  Root number(Root root);

  const client::ExtensionSpec& spec;
  const CpuTarget& target;
  // One for each source. Its key says nothing of the others, so that it outlives their edits.
  std::vector<SourceSet> sets;
  std::vector<size_t> link_order;  // Where each is among the spec's sources.
  Roots roots;                     // Those of all sets, in no order of search.
  CompileOptions cxx;
  CompileOptions cuda{Dialect::nvcc};
  CompileOptions link;
  std::string host_compiler;  // nvcc's, if the flags name one.
  Words library_dirs;
  bool is_native = false;
  // Its own files use __FILE__ for more than messages, so a build serves only where they lie.
  bool keeps_paths = false;
  cache::Digest torch_build;
};

inline bool is_cuda(const SourceSet& set) { return set.options.dialect == Dialect::nvcc; }

// Tells builds of a shared library apart without reading hundreds of megabytes.
cache::Digest library_identity(const std::string& path);

}  // namespace opkiln::daemon
