// keygen, export and import.
#include <fmt/core.h>

#include "cache/bundle.hpp"
#include "daemon/build/session.hpp"
#include "daemon/cli/commands.hpp"
#include "daemon/cli/opened_store.hpp"
#include "daemon/cli/prewarm.hpp"
#include "daemon/cli/record_names.hpp"

namespace opkiln::daemon {
namespace {

int generate_key(const Invocation& invocation) {
  const std::string name = invocation.last("NAME");
  const cache::SigningKey key = cache::SigningKey::generate(name);
  fmt::print(
      "Made key {1}.\n"
      "{0}.key is secret. Machines that publish set OPKILN_SIGNING_KEY to it.\n"
      "{0}.pub is public. Machines that load add it to OPKILN_TRUSTED_KEYS.\n",
      name, cache::key_id(key.public_key()));
  return 0;
}

// Empty if the command line chooses nothing, and so everything.
cache::IsNamed chosen_records(const Invocation& invocation, cache::Store& store) {
  if (!invocation.has("NAME") && !invocation.has("--file")) {
    return {};
  }
  std::set<cache::Digest> ids =
      invocation.has("--file") ? records_for_lists(invocation) : std::set<cache::Digest>();
  RecordNames names(invocation.all("NAME"));
  store.for_each_row([&](const cache::Row& row) {
    if (names.has(*row.record)) {
      ids.insert(row.record->id());
    }
  });
  names.require_all_met("exported");
  return [ids](const cache::Record& record) { return ids.contains(record.id()); };
}

int export_store(const Invocation& invocation) {
  OpenedStore opened(invocation.caller);
  const std::string file = invocation.last("FILE");
  const cache::Access access = Session(invocation.caller, Purpose::serve).access;
  const cache::ExportReport report =
      cache::export_bundle(opened.store, access, file, chosen_records(invocation, opened.store));
  fmt::print("Exported {} records to {}.\n", report.count(), file);
  for (const auto& [op, count] : report.records) {
    fmt::print("{:>6}  {}\n", count, op);
  }
  for (const std::string& line : report.left_out) {
    fmt::print("Left out {}.\n", line);
  }
  return 0;
}

int import_into_store(const Invocation& invocation) {
  OpenedStore opened(invocation.caller);
  const std::string file = invocation.last("FILE");
  const cache::Access access = Session(invocation.caller, Purpose::serve).access;
  fmt::print("Imported {} records from {}.\n", cache::import_bundle(opened.store, access, file),
             file);
  return 0;
}

}  // namespace

std::vector<Subcommand> team_commands() {
  return {
      {"keygen",
       "Make a key pair for signing what a team shares",
       "opkiln keygen team",
       {{"NAME", Option::required_value, "Writes NAME.key and NAME.pub"}},
       generate_key},
      {"export",
       "Write the local cache, or a part of it, to a signed bundle",
       "OPKILN_SIGNING_KEY=team.key opkiln export ops.bundle\nopkiln export ops.bundle cpu_adam "
       "flash-attn\nopkiln export ops.bundle --file ops.toml",
       {{"FILE", Option::required_value, "The bundle to write"},
        {"NAME", Option::values, "Only these ops, packages or record ids"},
        {"--file", Option::values, "Only what this prewarm list needs"}},
       export_store},
      {"import",
       "Add a bundle to the local cache, all of it or nothing",
       "OPKILN_TRUSTED_KEYS=team.pub opkiln import ops.bundle",
       {{"FILE", Option::required_value, "The bundle to read"}},
       import_into_store},
  };
}

}  // namespace opkiln::daemon
