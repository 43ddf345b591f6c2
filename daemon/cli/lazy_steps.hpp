// The steps of a lazy package's builder that this program takes, and prewarm's call of that
// builder.
#pragma once

#include "daemon/cli/prewarm_report.hpp"

namespace opkiln::daemon {

// `opkiln replay-command MODE NAME=VALUE... -- COMMAND...` runs a recorded command, with those
// variables in place of the caller's. MODE is "plain", "daemon" for a cached compile, or "idle" for
// one in this process, with only the cycles that nobody wants.
int replay_command(const Words& arguments);

// `opkiln record-call PACKAGE FILE` adds to the list of OPKILN_RECORD, if there is one.
int record_call(const Words& arguments);

// Builds the listed files of lazy packages.
void prewarm_packages(const Session& session, const std::vector<ListEntry>& entries,
                      PrewarmReport& report);

}  // namespace opkiln::daemon
