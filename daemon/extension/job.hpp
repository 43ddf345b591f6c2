// What every step of one extension's build works from.
#pragma once

#include "daemon/build/builder.hpp"
#include "daemon/extension/plan.hpp"
#include "daemon/extension/tools.hpp"

namespace opkiln::daemon {

struct ExtensionJob {
  Builder& builder;
  const Session& session;
  const ExtensionPlan& plan;
  const ExtensionTools& tools;
};

// A source set as one compiler sees it, with that compiler's folders after its own.
struct CompilerInput {
  CompilerInput(const SourceSet& given, const ExtensionCompiler& chosen);

  // Lacks only how to build it.
  Need need(const ExtensionJob& job, const std::string& kind) const;

  SourceSet set;
  const ExtensionCompiler& compiler;
};

}  // namespace opkiln::daemon
