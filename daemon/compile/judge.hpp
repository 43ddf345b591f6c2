// Whether a record with the right key is what these units would give now.
#pragma once

#include "daemon/compile/loadable.hpp"
#include "daemon/compile/unit.hpp"

namespace opkiln::daemon {

struct Expectation {
  // With no fingerprint, any trusted build will do that the machine can run.
  std::optional<cache::Digest> fingerprint;
  std::string label;
  std::string other_target;  // The recipe's mismatch, if the record is for another target.
  int rank = 0;

  // What the record's inputs are numbered by. Those under a toolchain's are left out with it.
  Roots roots;
  Roots link_roots;

  // Each source's unit, and then any link. Few records need them.
  std::function<std::vector<CompileUnit>()> units;
  LibraryHints library_hints;

  // Of a record that one unit made.
  static Expectation of(const CompileUnit& unit);
};

Verdict judge(const Session& session, const cache::Record& record, const Expectation& expected);

// Throws Error if a load would get code that its CPU cannot run, or if prewarm has built what
// would not load.
void require_runnable(const Session& session, const cache::Record& record,
                      const LibraryHints& hints);

// Version 1 overlooked some inputs. Returns why such a record may be wrong, if it may.
std::optional<std::string> why_version_1_may_be_stale(const cache::Record& record,
                                                      const Expectation& expected);

}  // namespace opkiln::daemon
