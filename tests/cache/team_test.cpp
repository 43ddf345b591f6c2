#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <thread>

#include "cache/bundle.hpp"
#include "cache/compression.hpp"
#include "cache/team/catalog.hpp"
#include "cache/team/remote.hpp"
#include "tests/cache/scene.hpp"

namespace {

// The next opens of files in a team folder fail with this errno, as they can on NFS.
std::atomic<int> injected_errno;
std::atomic<int> injections_left;

}  // namespace

extern "C" int __real_open(const char* path, int flags, mode_t mode);
extern "C" int __wrap_open(const char* path, int flags, mode_t mode) {
  if (injections_left > 0 && std::string_view(path).find("/v1/") != std::string::npos) {
    --injections_left;
    errno = injected_errno;
    return -1;
  }
  return __real_open(path, flags, mode);
}

namespace opkiln::cache::test {
namespace {

struct Team {
  Folder folder;
  Key key = Key::generate(folder / "team");
  std::string remote = "file://" + folder / "shared";

  Access publisher() const { return {.remote = remote, .signing_key = folder / "team.key"}; }
  Access reader() const { return {.remote = remote, .trusted_keys = {folder / "team.pub"}}; }

  void publish(const Build& build) const {
    Machine machine(publisher());
    machine.access.prewarm = true;
    machine.add(build);
    REQUIRE(machine.cache->finish_uploads(machine.access).empty());
  }
  std::string slot(const Build& build) const {
    return folder / ("shared/v1/keys/" + build.record.key.hex() + ".0");
  }
  std::string blob(const Build& build) const {
    return folder / ("shared/v1/blobs/" + build.record.artifact.hex());
  }
};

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

std::vector<Build> fixture_builds() { return {Build("one"), Build("two", "sm_90", 3000)}; }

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
        std::vector{build.record});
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
    Key::generate(team.folder / "next");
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
    entry = SignedRecord::sign(build.record, Key::generate(team.folder / "stranger"));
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
  CHECK_FALSE(fs::exists(team.folder / "shared"));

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
  CHECK(export_bundle(store, machine.access, team.folder / "bundle") == 2);
}

TEST_CASE("an upload that fails or is evicted is reported") {
  const Team team;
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

TEST_CASE("a shared folder survives NFS's errors, and its files are never replaced") {
  const Team team;
  fs::create_directory(team.folder / "shared");
  fs::permissions(team.folder / "shared", fs::perms(02770));
  const Build build("op");
  team.publish(build);
  CHECK(fs::status(team.blob(build)).permissions() == fs::perms(0640));
  CHECK(fs::status(team.folder / "shared/v1/keys").permissions() == fs::perms(02770));
  fs::create_hard_link(team.blob(build), team.folder / "blob");
  fs::create_hard_link(team.slot(build), team.folder / "slot");

  for (const int code : {ESTALE, EBUSY}) {
    injected_errno = code;
    injections_left = 2;
    CHECK(Machine(team.reader()).serves(build));
  }
  // The client remembers a miss: the files look absent, yet creating them says that they exist.
  injected_errno = ENOENT;
  for (int hidden = 1; hidden <= 3; ++hidden) {
    injections_left = hidden;
    team.publish(build);
  }
  CHECK(fs::equivalent(team.blob(build), team.folder / "blob"));
  CHECK(fs::equivalent(team.slot(build), team.folder / "slot"));
}

TEST_CASE("a folder that hangs costs one timeout") {
  const Team team;
  const Build build("op");
  team.publish(build);
  fs::remove(team.slot(build));
  REQUIRE(mkfifo(team.slot(build).c_str(), 0600) == 0);
  Machine machine(team.reader());
  machine.access.remote_timeout = std::chrono::milliseconds(200);
  CHECK_FALSE(machine.serves(build));
  CHECK_FALSE(machine.serves(build));
  CHECK(machine.count(Counter::remote_errors) == 1);
  CHECK_THAT(machine.warnings, mentions("did not answer in time"));
  const File releases_the_reader(team.slot(build), O_RDWR);
}

TEST_CASE("remotes come from the caller's settings, and their names hold no secret") {
  const Folder home;
  fs::create_directory(home / ".aws");
  write_bytes(
      home / ".aws/credentials",
      "[default]\naws_access_key_id = A\naws_secret_access_key = a\n\n"
      "[ci]\r\naws_access_key_id=B\r\naws_secret_access_key=b=\r\naws_session_token = t\r\n");
  write_bytes(home / ".aws/config", "[profile ci]\nregion = eu-west-1\n");
  Access access{.remote = "s3://bucket/ops/", .environment = {{"HOME", home.path}}};
  CHECK(Remote::of(access).root == "https://bucket.s3.us-east-1.amazonaws.com/ops");
  CHECK(Remote::of(access).user == "A");
  access.environment["AWS_PROFILE"] = "ci";
  access.remote = "s3://dotted.bucket";
  CHECK(Remote::of(access).root == "https://s3.eu-west-1.amazonaws.com/dotted.bucket");
  CHECK(Remote::of(access).password + Remote::of(access).token == "b=t");
  access.environment["AWS_ACCESS_KEY_ID"] = "C";
  CHECK(Remote::of(access).token.empty());

  access.remote = "https://me:p%40ss@host:8443/ops/";
  CHECK(Remote::of(access).root == "https://host:8443/ops");
  CHECK(Remote::of(access).password == "p@ss");
  CHECK(Remote::of({.remote = "file:///mnt/ops/"}).root == "/mnt/ops");
  for (const char* wrong : {"ftp://me:secret@host", "https://host/?token=secret", "file://secret",
                            "https://me:secret/@host", "s3://key:secret@bucket", "s3://"}) {
    CHECK_THROWS_WITH(Remote::of({.remote = wrong}),
                      mentions("OPKILN_REMOTE") && !mentions("secret"));
  }
}

TEST_CASE("an import is all or nothing") {
  const Team team;
  Machine source({.signing_key = team.folder / "team.key"});
  source.add(Build("first", "x86-64", 20));
  source.add(Build("second", "x86-64", 20));
  Store exported = source.store();
  const std::string path = team.folder / "ops.bundle";
  CHECK_THROWS_WITH(export_bundle(exported, {}, path), mentions("OPKILN_SIGNING_KEY"));
  CHECK_FALSE(fs::exists(path));
  REQUIRE(export_bundle(exported, source.access, path) == 2);
  const std::string bundle = read_bytes(path);

  Machine target({.trusted_keys = {team.folder / "team.pub"}});
  Store store = target.store();
  const auto import = [&](const std::string& bytes, const Access& access) {
    write_bytes(path, bytes);
    return import_bundle(store, access, path);
  };
  for (std::size_t offset = 0; offset < bundle.size(); offset += 3) {
    CAPTURE(offset);
    std::string altered = bundle;
    altered[offset] ^= 1;
    CHECK_THROWS_WITH(import(altered, target.access), mentions("Nothing was imported"));
    CHECK_THROWS_WITH(import(bundle.substr(0, offset), target.access),
                      mentions("Nothing was imported"));
  }
  CHECK_THROWS(import(bundle + "x", target.access));
  CHECK_THROWS_WITH(import(bundle, {}), mentions("OPKILN_TRUSTED_KEYS"));
  Access cramped = target.access;
  cramped.max_size = 1000;
  CHECK_THROWS_WITH(import(bundle, cramped), mentions("OPKILN_MAX_SIZE"));
  CHECK(target.usage().records == 0);

  CHECK(import(bundle, target.access) == 2);
  CHECK(import(bundle, target.access) == 2);
  CHECK(store.verify() == 2);
  CHECK(target.serves(Build("second", "x86-64", 20)));
}

TEST_CASE("what version 1 wrote still opens") {
  const Folder copy;
  fs::copy(OPKILN_CACHE_FIXTURES "/v1", copy.path, fs::copy_options::recursive);
  Machine from_store;
  fs::create_directory(from_store.directory);
  fs::copy(copy / "store.db", from_store.database());
  fs::permissions(from_store.directory, fs::perms(0700));
  fs::permissions(from_store.database(), fs::perms(0600));
  Machine from_team({.remote = "file://" + copy / "shared", .trusted_keys = {copy / "team.pub"}});
  Machine from_bundle({.trusted_keys = {copy / "team.pub"}});
  Store store = from_bundle.store();
  import_bundle(store, from_bundle.access, copy / "ops.bundle");
  for (const Build& build : fixture_builds()) {
    CHECK(from_store.serves(build));
    CHECK(from_team.serves(build));
    CHECK(from_bundle.serves(build));
  }
  CHECK(from_store.count(Counter::compiles) == 2);
}

// Run when a format changes, and keep the result beside the older fixtures.
TEST_CASE("write fixtures to ./fixtures", "[.fixtures]") {
  const Team team;
  Machine machine(team.publisher());
  for (const Build& build : fixture_builds()) {
    machine.add(build);
  }
  REQUIRE(machine.cache->finish_uploads(machine.access).empty());
  Store store = machine.store();
  export_bundle(store, machine.access, team.folder / "ops.bundle");
  fs::copy(machine.database(), team.folder.path);
  fs::remove(team.folder / "team.key");
  fs::copy(team.folder.path, "fixtures", fs::copy_options::recursive);
}

}  // namespace opkiln::cache::test
