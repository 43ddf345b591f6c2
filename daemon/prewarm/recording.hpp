// What a job asks for, in prewarm's terms: for OPKILN_RECORD, and as the remedy of a miss.
#pragma once

#include "daemon/build/session.hpp"
#include "daemon/prewarm/list.hpp"

namespace opkiln::daemon {

// Entries that mean the same from any folder, for the caller's CPU.
ListEntry entry_for(const Session& session, ListedOp op, const std::optional<GpuRequest>& gpu = {});
ListEntry entry_for(const Session& session, const client::ExtensionSpec& extension);

// Each extension's latest load is kept as a list, by which `opkiln explain NAME` knows it.
std::string last_load_path(const Session& session, const std::string& name);
void note_last_load(const Session& session, const client::ExtensionSpec& extension);

// Adds it to the caller's OPKILN_RECORD, unless it may not leave this machine.
void record_jit_use(const Session& session, const cache::Record& used);

// Returns what `serve` does. If that succeeds or throws Miss, the entry goes into the caller's
// OPKILN_RECORD, and a Miss becomes an Error with the command that supplies it.
std::string serve_recorded(const Session& session, const std::function<ListEntry()>& entry,
                           const std::function<std::string()>& serve);

}  // namespace opkiln::daemon
