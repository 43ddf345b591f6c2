// keygen, export and import.
#include <fmt/core.h>

#include "cache/bundle.hpp"
#include "daemon/build/session.hpp"
#include "daemon/cli/commands.hpp"
#include "daemon/cli/opened_store.hpp"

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

int export_store(const Invocation& invocation) {
  OpenedStore opened(invocation.caller);
  const std::string file = invocation.last("FILE");
  const cache::Access access = Session(invocation.caller, Purpose::serve).access;
  fmt::print("Exported {} records to {}.\n", cache::export_bundle(opened.store, access, file),
             file);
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
       "Write the local store to a signed bundle",
       "OPKILN_SIGNING_KEY=team.key opkiln export ops.bundle",
       {{"FILE", Option::required_value, "The bundle to write"}},
       export_store},
      {"import",
       "Add a bundle to the local store, all of it or nothing",
       "OPKILN_TRUSTED_KEYS=team.pub opkiln import ops.bundle",
       {{"FILE", Option::required_value, "The bundle to read"}},
       import_into_store},
  };
}

}  // namespace opkiln::daemon
