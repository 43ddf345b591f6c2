// What earlier releases stored still opens, and what later ones store is left alone.
#include "cache/bundle.hpp"
#include "cache/bundle_file.hpp"
#include "cache/compression.hpp"
#include "cache/limits.hpp"
#include "cache/team/catalog.hpp"
#include "tests/cache/scene.hpp"

namespace opkiln::cache::test {
namespace {

std::string as_version_9(std::string bytes) {
  bytes[bytes.find('\n') - 1] = '9';
  return bytes;
}

SignedRecord newer_record(const Build& build, const SigningKey& key) {
  const std::string body = as_version_9(encode_record(build.record));
  return {key.sign(Digest::of(body)), body};
}

}  // namespace

TEST_CASE("what each version wrote still opens") {
  const int version = GENERATE(1, 2);
  const auto as_written = [&](Build build) {
    if (version == 1) {
      build.record.version = 1;
      build.record = decode_record(encode_record(build.record));
    }
    return build;
  };
  const Folder copy;
  fs::copy(fs::read_symlink("/proc/self/exe").parent_path() / fmt::format("fixtures/v{}", version),
           copy.path, fs::copy_options::recursive);
  const Access trusting{.trusted_keys = {copy / "team.pub"}};
  Machine from_store(trusting);
  fs::create_directory(from_store.directory);
  fs::copy(copy / "store.db", from_store.database());
  fs::permissions(from_store.directory, fs::perms(0700));
  fs::permissions(from_store.database(), fs::perms(0600));
  Machine from_team(trusting);
  from_team.access.remote = "file://" + copy / "shared";
  Machine from_bundle(trusting);
  Store store = from_bundle.store();
  import_bundle(store, trusting, copy / "ops.bundle");
  for (const Build& build :
       {as_written(Build("built")), as_written(Build("fetched", "sm_90", 3000))}) {
    CHECK(from_store.serves(build));
    CHECK(from_team.serves(build));
    CHECK(from_bundle.serves(build));
  }
  CHECK(from_team.serves(as_written(Build("indexed"))));
  CHECK(from_store.store().verify() == 2);
  CHECK(from_store.usage().records == 2);
  CHECK(from_store.usage().queued_uploads == 1);
  CHECK(from_store.count(Counter::compiles) == 1);
  from_store.access.trusted_keys.clear();
  CHECK_FALSE(from_store.serves(Build("fetched", "sm_90", 3000)));
}

// Run when a format changes, and keep the result beside the older fixtures.
TEST_CASE("write fixtures to ./fixtures", "[.fixtures]") {
  const Team team;
  const Build built("built");
  const Build fetched("fetched", "sm_90", 3000);
  const Build indexed("indexed");
  for (const Build& build : {built, fetched, indexed}) {
    team.publish(build);
  }
  Catalog index{.next_slot = 1, .records = Catalog::decode(read_bytes(team.slot(indexed))).records};
  index.skip_slot();
  write_bytes(fs::path(team.slot(indexed)).replace_extension("index"), index.encode());
  fs::remove(team.slot(indexed));

  Machine machine(team.reader());
  machine.add(built);
  REQUIRE(machine.serves(fetched));
  machine.cache.reset();
  {
    Store store = machine.store();
    store.write([&](Connection& connection) {
      tables::queue_upload(connection, "https://example.com/ops", Upload::of(built.record));
    });
    export_bundle(store, team.publisher(), team.folder / "ops.bundle");
  }
  fs::copy(machine.database(), team.folder.path);
  fs::remove(team.folder / "team.key");
  fs::copy(team.folder.path, "fixtures", fs::copy_options::recursive);
}

TEST_CASE("a newer opkiln's store is left as it is") {
  Machine machine;
  machine.add(Build("op"));
  CHECK(machine.serves(Build("op")));
  machine.run_sql("ALTER TABLE records RENAME TO entries; PRAGMA user_version = 2");
  CHECK_FALSE(machine.serves(Build("op")));
  machine.add(Build("other"));
  CHECK_THAT(machine.warnings, mentions("a newer opkiln wrote it"));
  machine.restart();
  const std::string before = read_bytes(machine.database());
  machine.add(Build("other"));
  machine.restart();
  CHECK(read_bytes(machine.database()) == before);
  CHECK_FALSE(fs::exists(machine.database() + ".damaged"));
}

TEST_CASE("a newer opkiln's record in a local store is a miss, and stays") {
  Machine machine;
  const Build build("op");
  NewRow newer(build.record, compress(build.artifact), {}, false);
  newer.row.id.body = Digest::of(as_version_9(encode_record(build.record)));
  newer.body = compress(as_version_9(encode_record(build.record)));
  machine.store().insert(newer, 0);
  CHECK_FALSE(machine.serves(build));
  CHECK(machine.store().verify() == 0);
  CHECK(machine.usage().records == 1);
  CHECK(machine.count(Counter::damaged) == 0);
}

TEST_CASE("a newer opkiln's entry in a team store is a miss that says so, and stays") {
  const Team team;
  const Build build("op");
  team.publish(build);
  std::string newer = read_bytes(team.slot(build));
  SECTION("catalog") { newer = compress(as_version_9(decompress(newer, k_max_catalog_size))); }
  SECTION("record") { newer = Catalog{.records = {newer_record(build, team.key)}}.encode(); }
  write_bytes(team.slot(build), newer);

  Machine machine(team.reader());
  CHECK_FALSE(machine.serves(build));
  CHECK_THAT(machine.warnings, mentions("of version 9") && mentions("upgrade opkiln"));
  team.publish(build);
  CHECK(machine.serves(build));
  CHECK(read_bytes(team.slot(build)) == newer);
}

TEST_CASE("a newer opkiln's bundle is refused by name") {
  const Team team;
  const Build build("op");
  const std::string path = team.folder / "ops.bundle";
  BundleWriter writer(path);
  writer.add(newer_record(build, team.key), compress(build.artifact));
  writer.finish();
  Machine machine(team.reader());
  Store store = machine.store();
  CHECK_THROWS_WITH(import_bundle(store, machine.access, path),
                    mentions("an opkiln record of version 9"));
  write_bytes(path, as_version_9(read_bytes(path)));
  CHECK_THROWS_WITH(import_bundle(store, machine.access, path),
                    mentions("an opkiln bundle of version 9") && mentions("upgrade opkiln"));
  write_bytes(path, "something else entirely");
  CHECK_THROWS_WITH(import_bundle(store, machine.access, path), mentions("not an opkiln bundle"));
}

}  // namespace opkiln::cache::test
