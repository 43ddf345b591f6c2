// Publishing to a team store, and trusting what it serves.
#include <unistd.h>

#include <thread>

#include "cache/bundle.hpp"
#include "cache/compression.hpp"
#include "cache/team/catalog.hpp"
#include "tests/cache/scene.hpp"

namespace opkiln::cache::test {
namespace {

// Machines publish different targets of one key at the same moment.
void check_racing_publishers(const Access& publisher, const Access& reader) {
  constexpr int machines = 6;
  constexpr int targets_each = 3;
  const std::string op = unique_token();
  const auto build = [&](int index) { return Build(op, "sm_" + std::to_string(index)); };
  std::vector<std::vector<std::string>> failures(machines);
  std::vector<std::jthread> threads;
  for (int index = 0; index < machines; ++index) {
    threads.emplace_back([&, index] {
      Machine machine(publisher);
      for (int target = 0; target < targets_each; ++target) {
        machine.add(build(index * targets_each + target));
      }
      failures[index] = machine.cache->finish_uploads(machine.access);
    });
  }
  threads.clear();
  CHECK(failures == std::vector<std::vector<std::string>>(machines));
  Machine cold(reader);
  for (int index = 0; index < machines * targets_each; ++index) {
    CHECK(cold.serves(build(index)));
  }
  CHECK(cold.warnings.empty());
}

}  // namespace

TEST_CASE("racing publishers lose nothing in a folder") {
  const Team team;
  check_racing_publishers(team.publisher(), team.reader());
}

// tests/team/test_servers.py runs this against each server.
TEST_CASE("racing publishers lose nothing on a server", "[.server]") {
  const Team team;
  Access publisher = team.publisher();
  Access reader = team.reader();
  for (Access* access : {&publisher, &reader}) {
    for (char** entry = environ; *entry != nullptr; ++entry) {
      const std::string text = *entry;
      access->environment[text.substr(0, text.find('='))] = text.substr(text.find('=') + 1);
    }
    access->remote = access->environment["OPKILN_REMOTE"];
    access->remote_token = access->environment["OPKILN_REMOTE_TOKEN"];
    access->remote_ca = access->environment["OPKILN_REMOTE_CA"];
    access->remote_timeout = std::chrono::seconds(30);
  }
  check_racing_publishers(publisher, reader);
}

TEST_CASE("a fetched record is kept, and removing its key revokes it") {
  const Team team;
  const Build build("op");
  team.publish(build);
  Machine machine(team.reader());
  CHECK_FALSE(machine.serves(build, Lookup::local));
  CHECK(machine.cache->records_of_key(machine.access, build.record.key, Lookup::everywhere) ==
        std::vector{redacted(build.record)});
  CHECK(machine.serves(build));
  CHECK(machine.serves(build, Lookup::local));
  CHECK(machine.count(Counter::remote_hits) == 1);

  Machine container({.base_cache = machine.directory});
  CHECK_FALSE(container.serves(build));
  container.access.trusted_keys = machine.access.trusted_keys;
  CHECK(container.serves(build));

  SECTION("from the setting") { machine.access.trusted_keys.clear(); }
  SECTION("from the disk") { fs::remove(team.folder / "team.pub"); }
  SECTION("by replacing it") {
    SigningKey::generate(team.folder / "next");
    fs::rename(team.folder / "next.pub", team.folder / "team.pub");
  }
  CHECK_FALSE(machine.serves(build));
  CHECK(machine.cache->records_of_op(machine.access, "op").empty());
  CHECK_THAT(machine.warnings, mentions(key_id(team.key.public_key())));
  machine.add(build);
  CHECK(machine.serves(build, Lookup::local));
}

TEST_CASE("a forged or damaged entry is a counted miss, which the next publisher mends") {
  const Team team;
  const Build build("op");
  team.publish(build);
  Catalog slot = Catalog::decode(read_bytes(team.slot(build)));
  SignedRecord& entry = slot.records[0];
  const auto rewrite = [&] { write_bytes(team.slot(build), slot.encode()); };
  SECTION("unsigned") {
    entry.signature = {};
    rewrite();
  }
  SECTION("signed by a stranger") {
    entry = SignedRecord::sign(build.record, SigningKey::generate(team.folder / "stranger"));
    rewrite();
  }
  SECTION("with its requirements lowered") {
    Record lowered = build.record;
    lowered.requirements.cpu_features.clear();
    entry.body = encode_record(lowered);
    rewrite();
  }
  SECTION("of another key") {
    team.publish(Build("other"));
    write_bytes(team.slot(build), read_bytes(team.slot(Build("other"))));
  }
  SECTION("truncated record") { fs::resize_file(team.slot(build), 100); }
  SECTION("oversized record") { fs::resize_file(team.slot(build), 1 << 30); }
  SECTION("other artifact") { write_bytes(team.blob(build), compress(noise("other", 200))); }
  SECTION("truncated artifact") { fs::resize_file(team.blob(build), 100); }
  SECTION("oversized artifact") { fs::resize_file(team.blob(build), 1 << 30); }
  SECTION("artifact that explodes") {
    write_bytes(team.blob(build), compress(std::string(1 << 20, 0)));
  }
  SECTION("missing artifact") { fs::remove(team.blob(build)); }

  Machine machine(team.reader());
  CHECK_FALSE(machine.serves(build));
  CHECK(machine.count(Counter::remote_rejected) == 1);
  CHECK(machine.usage().records == 0);
  CHECK_THAT(machine.warnings, mentions("is not used"));
  team.publish(build);
  CHECK(machine.serves(build));
}

TEST_CASE("a machine publishes only what it built and may share") {
  const Team team;
  const Team other_team;
  other_team.publish(Build("fetched"));
  Machine machine(other_team.reader());
  REQUIRE(machine.serves(Build("fetched")));
  machine.add(Build("earlier"));
  Build header("header");
  header.record.kind = "pch";

  machine.access.remote = team.remote;
  machine.access.signing_key = team.publisher().signing_key;
  CHECK(machine.serves(Build("earlier")));
  CHECK(machine.cache->finish_uploads(machine.access).empty());
  CHECK(fs::is_empty(team.folder / "shared"));

  machine.access.prewarm = true;
  machine.add(header);
  for (int round = 0; round < 2; ++round) {
    for (const Build& build : {Build("fetched"), Build("earlier"), header}) {
      CHECK(machine.serves(build));
    }
    CHECK(machine.cache->finish_uploads(machine.access).empty());
  }
  CHECK(machine.count(Counter::uploads) == 1);
  CHECK(Machine(team.reader()).serves(Build("earlier")));
  Store store = machine.store();
  CHECK(export_bundle(store, machine.access, team.folder / "bundle").count() == 2);
}

TEST_CASE("an upload that fails or is evicted is reported") {
  const Team team;
  fs::remove(team.folder / "shared");
  write_bytes(team.folder / "shared", "a file in the folder's place");
  Machine machine(team.publisher());
  machine.add(Build("op", "sm_90"));
  CHECK_THAT(machine.cache->finish_uploads(machine.access).at(0),
             mentions("cannot upload op variant for sm_90"));
  CHECK(machine.usage().queued_uploads == 1);
  machine.store().collect_garbage(1);
  CHECK_THAT(machine.cache->finish_uploads(machine.access).at(0), mentions("OPKILN_MAX_SIZE"));
  CHECK(machine.usage().queued_uploads == 0);
}

}  // namespace opkiln::cache::test
