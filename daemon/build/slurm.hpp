// Has another machine answer a request, as a Slurm step of `opkiln _step`. The request goes in on
// the step's stdin and the reply comes back on its stdout, so the two share no folder.
#pragma once

#include "daemon/build/session.hpp"

namespace opkiln::daemon {

constexpr std::string_view k_step_command = "_step";

// The work is to be done on this machine after all. Not an Error, so that nothing reports it.
struct RunLocally : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct StepReply {
  enum Ending { done, unfit_node, out_of_memory, failed };

  Ending ending = done;
  std::string text;  // The result, or why there is none.

  OPKILN_FIELDS(ending, text)
};

// Returns the result, or throws RunLocally. A node that is unfit for one request of a `kind` is
// spared the others.
std::string run_step(const Session& session, const std::string& kind, const std::string& request);

// The node's side. Returns the exit status.
int serve_step(const std::function<StepReply(const std::string&)>& answer);

}  // namespace opkiln::daemon
