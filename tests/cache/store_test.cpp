// What the local store keeps, serves and evicts.
#include "base/file_stamps.hpp"
#include "cache/limits.hpp"
#include "tests/cache/scene.hpp"

namespace opkiln::cache::test {

TEST_CASE("builds and counters outlive the daemon, in a private folder") {
  Machine machine;
  const Build build("op");
  CHECK_FALSE(machine.serves(build));
  machine.add(build);
  machine.cache->count_compile();
  CHECK(machine.serves(build));
  machine.restart();
  CHECK(machine.serves(build));
  CHECK(machine.count(Counter::compiles) == 2);
  CHECK(machine.count(Counter::local_hits) == 2);
  CHECK(machine.count(Counter::saved_ms) == 140);
  CHECK(machine.cache->records_of_op(machine.access, "op") == std::vector{build.record});
  CHECK(fs::status(machine.directory).permissions() == fs::perms(0700));
  CHECK(fs::status(machine.database()).permissions() == fs::perms(0600));
  CHECK(machine.warnings.empty());
}

TEST_CASE("eviction takes the least recently used, prewarmed ones last, and shrinks the file") {
  const auto build = [](const std::string& name) { return Build(name, "x86-64", 100'000); };
  Machine machine({.max_size = 480'000, .prewarm = true});
  machine.add(build("prewarmed"));
  machine.access.prewarm = false;
  for (const char* name : {"used", "idle", "recent"}) {
    machine.add(build(name));
  }
  CHECK(machine.serves(build("used")));
  machine.add(build("newest"));
  CHECK_FALSE(machine.serves(build("idle")));
  for (const char* name : {"prewarmed", "used", "recent", "newest"}) {
    CHECK(machine.serves(build(name)));
  }
  CHECK(machine.count(Counter::evictions) == 1);
  CHECK(fs::file_size(machine.database()) <= 480'000);

  CHECK(machine.store().collect_garbage(200'000) == 3);
  CHECK(fs::file_size(machine.database()) <= 200'000);
  CHECK(machine.serves(build("prewarmed")));

  machine.add(Build("huge", "x86-64", 500'000));
  CHECK_THAT(machine.warnings, mentions("OPKILN_MAX_SIZE"));
  CHECK(machine.serves(build("prewarmed")));
}

TEST_CASE("old prewarmed records leave room for what is in daily use") {
  const auto build = [](int number) { return Build(std::to_string(number), "x86-64", 50'000); };
  Machine machine({.max_size = 1'000'000, .prewarm = true});
  for (int number = 0; number < 30; ++number) {
    machine.add(build(number));
  }
  machine.access.prewarm = false;
  for (int number = 100; number < 130; ++number) {
    machine.add(build(number));
  }
  CHECK((machine.serves(build(129)) && machine.serves(build(128)) && machine.serves(build(127))));
  CHECK((machine.serves(build(29)) && machine.serves(build(20))));
}

TEST_CASE("an artifact is unpacked once, and again if its file is harmed") {
  Machine machine({.max_size = 1'000'000});
  const Build build("op");
  machine.add(build);
  const auto file = [&] {
    const Rank any = [](const Record&) { return 0; };
    return machine.cache->find(machine.access, build.record.key, any, Lookup::local, {Form::file})
        ->file;
  };
  const auto stamp = file_stamp(file());
  CHECK(file_stamp(file()) == stamp);
  fs::permissions(file(), fs::perms::owner_all);
  write_bytes(file(), noise("other", build.artifact.size()));
  CHECK(read_bytes(file()) == build.artifact);
}

TEST_CASE("an SQL error that is no damage leaves the database in place") {
  Machine machine;
  machine.add(Build("op"));
  CHECK_THROWS_WITH(machine.run_sql("SELECT abs(-9223372036854775808)"), mentions("overflow"));
  CHECK(machine.serves(Build("op")));
}

TEST_CASE("edits of a header do not pile up records, and shared artifacts stay") {
  Machine machine;
  machine.add(Build("op", "other target"));
  Build build("op");
  for (int edit = 0; edit < 20; ++edit) {
    build.record.inputs = std::to_string(edit);
    machine.add(build);
    build.record.compile_ms += 1;
    machine.add(build);
  }
  CHECK(machine.serves(build));
  CHECK(machine.serves(Build("op", "other target")));
  CHECK(machine.store().verify() == k_max_header_sets + 1);
  CHECK(machine.usage().records == k_max_header_sets + 1);
}

TEST_CASE("an artifact or a record over its limit is not cached") {
  Machine machine;
  Build build("op");
  SECTION("artifact") { build.record.artifact_size = k_max_artifact_size + 1; }
  SECTION("record") { build.record.inputs.resize(k_max_record_size); }
  machine.add(build);
  CHECK_THAT(machine.warnings, mentions("is over the limit of") && mentions("Split the op"));
  CHECK(machine.usage().records == 0);
}

}  // namespace opkiln::cache::test
