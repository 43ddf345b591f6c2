#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <future>
#include <random>

#include "cache/compression.hpp"
#include "cache/limits.hpp"
#include "tests/cache/scene.hpp"

namespace opkiln::cache::test {
namespace {

constexpr uid_t k_nobody = 65534;

// Root ignores permissions, so it steps down for a while.
struct OrdinaryUser {
  bool was_root = geteuid() == 0 && seteuid(k_nobody) == 0;
  ~OrdinaryUser() { CHECK((!was_root || seteuid(0) == 0)); }
};

void set_writable(const fs::path& folder, bool writable) {
  for (const fs::directory_entry& file : fs::directory_iterator(folder)) {
    fs::permissions(file, fs::perms(writable ? 0644 : 0444));
  }
  fs::permissions(folder, fs::perms(writable ? 0755 : 0555));
}

template <class Work>
pid_t in_child_process(const Work& work) {
  const pid_t child = fork();
  if (child == 0) {
    _exit(work() ? 0 : 1);
  }
  return child;
}

int exit_status_of(pid_t child) {
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

}  // namespace

TEST_CASE("a record cut at any length, or made longer, does not decode") {
  const Record record = Build("op").record;
  const std::string bytes = encode_record(record);
  CHECK(decode_record(bytes) == record);
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    CHECK_THROWS_AS(decode_record(bytes.substr(0, size)), BadData);
  }
  CHECK_THROWS_AS(decode_record(bytes + "x"), BadData);
}

TEST_CASE("decompression is bounded") {
  const std::string frame = compress(std::string(1 << 20, 'x'));
  CHECK(decompress(frame, 1 << 20).size() == 1 << 20);
  CHECK_THROWS_WITH(decompress(frame, (1 << 20) - 1), mentions("over the limit"));
  CHECK_THROWS_AS(decompress(frame + frame, 4 << 20), BadData);
  CHECK(decompress(compress(""), 0).empty());
}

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

TEST_CASE("the highest rank serves, and a damaged best gives way to the next") {
  Machine machine;
  machine.add(Build("op", "v2", 100));
  machine.add(Build("op", "v3", 5000));
  machine.add(Build("op", "v4", 100));
  const auto best = [&] {
    const Rank rank = [](const Record& record) {
      return record.target == "v4" ? std::nullopt : std::optional<int>(record.target[1]);
    };
    return machine.cache->find(machine.access, Digest::of("op"), rank, Lookup::local)
        ->record->target;
  };
  CHECK(best() == "v3");
  machine.run_sql("UPDATE blobs SET data = substr(data, 1, 4000) WHERE length(data) > 4000");
  CHECK(best() == "v2");
}

TEST_CASE("damage to a row is a miss, and a rebuild mends it") {
  for (const char* damage : {
           "UPDATE blobs SET data = x'00' WHERE digest IN (SELECT artifact FROM records)",
           "UPDATE blobs SET data = substr(data, 1, 50) WHERE digest IN (SELECT body FROM records)",
           "UPDATE blobs SET data = (SELECT data FROM blobs, records WHERE digest = artifact)",
           "DELETE FROM blobs WHERE digest IN (SELECT artifact FROM records)",
           "UPDATE records SET body = x'00'",
           "DROP TABLE blobs",
       }) {
    CAPTURE(damage);
    Machine machine;
    const Build build("op");
    machine.add(build);
    machine.run_sql(damage);
    CHECK_FALSE(machine.serves(build));
    machine.add(build);
    CHECK(machine.serves(build));
    CHECK(machine.count(Counter::damaged) == 1);
  }
}

TEST_CASE("a store that is ruined or deleted is replaced, also under a running daemon") {
  for (const bool is_running : {false, true}) {
    for (const std::string ruin : {"noise", "emptied", "halved", "deleted", "file deleted"}) {
      CAPTURE(is_running, ruin);
      Machine machine;
      machine.add(Build("old", "x86-64", 100'000));
      CHECK(machine.serves(Build("old", "x86-64", 100'000)));
      machine.cache->flush();
      if (!is_running) {
        machine.restart();
      }
      const std::size_t size = fs::file_size(machine.database());
      if (ruin == "noise") {
        write_bytes(machine.database(), noise("", size));
      } else if (ruin == "emptied" || ruin == "halved") {
        fs::resize_file(machine.database(), ruin == "halved" ? size / 2 : 0);
      } else {
        fs::remove_all(ruin == "deleted" ? machine.directory : machine.database());
      }
      // Pages in memory can hide the damage for a while, but never serve wrong bytes.
      const Build build("new");
      for (int attempt = 0; attempt < 2; ++attempt) {
        machine.serves(Build("old", "x86-64", 100'000));
        machine.add(build);
      }
      CHECK(machine.serves(build));
      machine.restart();
      machine.store().verify();
      machine.add(build);
      CHECK(machine.store().verify() >= 1);
      CHECK(machine.warnings.empty());
      if (!is_running) {
        CHECK(fs::exists(machine.database() + ".damaged") != ruin.ends_with("deleted"));
      }
    }
  }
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

TEST_CASE("a store that another user could write is not used") {
  Machine machine;
  machine.add(Build("op"));
  machine.restart();
  SECTION("its folder") { fs::permissions(machine.directory, fs::perms(0777)); }
  SECTION("its file") { fs::permissions(machine.database(), fs::perms(0666)); }
  if (geteuid() == 0) {
    SECTION("its owner") { REQUIRE(chown(machine.directory.c_str(), k_nobody, 0) == 0); }
  }
  CHECK_FALSE(machine.serves(Build("op")));
  CHECK_THAT(machine.warnings, mentions("could plant code") && mentions("OPKILN_CACHE_DIR"));
}

TEST_CASE("a read-only store serves hits, even if its daemon was killed") {
  Machine image;
  const pid_t builder = in_child_process([&] {
    image.add(Build("op"));
    return true;
  });
  REQUIRE(exit_status_of(builder) == 0);
  SECTION("killed") { REQUIRE(fs::file_size(image.database() + "-wal") > 0); }
  SECTION("closed") { REQUIRE(image.store().usage().records == 1); }
  set_writable(image.directory, false);
  {
    const OrdinaryUser user;
    Machine container({.base_cache = image.directory});
    CHECK(container.serves(Build("op")));
    CHECK(container.count(Counter::local_hits) == 1);
    CHECK(container.warnings.empty());

    CHECK(image.serves(Build("op")));
    CHECK(image.cache->try_lock_build({}));
    image.add(Build("other"));
    CHECK_THAT(image.warnings, mentions("cannot write the store in " + image.directory));
  }
  set_writable(image.directory, true);
  image.add(Build("other"));
  CHECK(image.serves(Build("other")));
}

TEST_CASE("a full disk is a warning, and loses nothing") {
  Machine machine;
  machine.add(Build("op"));
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit full{200'000, usual.rlim_max};
  std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &full);
  const Build large("large", "x86-64", 500'000);
  machine.add(large);
  const bool still_serves = machine.serves(Build("op"));
  setrlimit(RLIMIT_FSIZE, &usual);
  CHECK(still_serves);
  CHECK_THAT(machine.warnings, mentions("cannot write the store"));
  machine.add(large);
  CHECK(machine.serves(large));
  CHECK(machine.count(Counter::compiles) == 3);
  CHECK(machine.count(Counter::store_errors) == 1);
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
}

TEST_CASE("a hit does not wait for a writer") {
  Machine machine;
  machine.add(Build("op"));
  bool is_served = false;
  machine.store().write([&](Connection& connection) {
    connection.run("DELETE FROM records");
    is_served = std::async(std::launch::async, [&] { return machine.serves(Build("op")); }).get();
  });
  CHECK(is_served);
}

TEST_CASE("one process at a time builds a thing, until it dies") {
  Machine machine;
  std::shared_ptr<void> held = machine.cache->try_lock_build(Digest::of("a"));
  CHECK(held);
  CHECK_FALSE(machine.cache->try_lock_build(Digest::of("a")));
  CHECK(machine.cache->try_lock_build(Digest::of("b")));
  held.reset();
  exit_status_of(in_child_process([&] {
    held = machine.cache->try_lock_build(Digest::of("a"));
    return raise(SIGKILL) == 0;
  }));
  CHECK(machine.cache->try_lock_build(Digest::of("a")));
}

TEST_CASE("processes that create and share a store lose nothing") {
  constexpr int processes = 4;
  constexpr int builds = 25;
  Machine machine;
  std::vector<pid_t> children;
  for (int process = 0; process < processes; ++process) {
    children.push_back(in_child_process([&] {
      bool is_sound = true;
      for (int index = 0; index < builds; ++index) {
        const Build build(std::to_string(process * builds + index));
        machine.add(build);
        is_sound = is_sound && machine.serves(build);
        if (index % 8 == 0) {
          machine.cache->flush();
        }
      }
      machine.cache->flush();
      return is_sound && machine.warnings.empty();
    }));
  }
  for (const pid_t child : children) {
    CHECK(exit_status_of(child) == 0);
  }
  CHECK(machine.store().verify() == processes * builds);
  CHECK(machine.count(Counter::compiles) == processes * builds);
  CHECK(machine.count(Counter::local_hits) == processes * builds);
}

// For tests/bench/bench_store.py: records in the store, records in use, and seconds for a hit.
TEST_CASE("time hits in a small and a large store", "[.scale]") {
  constexpr int hits = 2000;
  const auto fill = [](const Machine& machine, int records) {
    machine.store().write([&](Connection& connection) {
      for (int index = 0; index < records; ++index) {
        Build build(std::to_string(index));
        build.artifact.resize(build.record.artifact_size = 8192);
        build.record.artifact = Digest::of(build.artifact);
        tables::insert(connection, NewRow(build.record, compress(build.artifact), {}, false));
      }
    });
  };
  std::minstd_rand random;
  const auto time_hits = [&](Machine& machine, int records, int in_use) {
    const auto start = std::chrono::steady_clock::now();
    for (int hit = 0; hit < hits; ++hit) {
      const Digest key = Digest::of(std::to_string(random() % in_use * (records / in_use)));
      machine.cache->find(machine.access, key, [](auto&) { return 0; }, Lookup::local).value();
    }
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    fmt::print("hit {} {} {}\n", records, in_use, time.count() / hits);
  };
  Machine small;
  Machine large;
  fill(small, 100);
  fill(large, 100'000);
  for (int round = 0; round < 9; ++round) {
    time_hits(small, 100, 100);
    time_hits(large, 100'000, 100);
    time_hits(large, 100'000, 100'000);
  }
}

}  // namespace opkiln::cache::test
