// Units that run on a Slurm node. Nothing that the node says is taken on trust about this machine's
// files: its record is judged here like any other.
#pragma once

#include "daemon/build/slurm.hpp"
#include "daemon/compile/unit.hpp"

namespace opkiln::daemon {

// Links and the embedded Clang's work take less time than a step.
inline bool can_run_remotely(const CompileUnit& unit) {
  return unit.kind == UnitKind::object || unit.kind == UnitKind::command ||
         unit.kind == UnitKind::image;
}

// As run_unit. Throws RunLocally for any failure, so that errors are always this machine's own.
Built run_on_slurm(const Session& session, const CompileUnit& unit, const ScratchDir& scratch);

// The node's side.
StepReply answer_step(const std::string& request);

}  // namespace opkiln::daemon
