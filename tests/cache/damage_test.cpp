// A local store that is damaged, full, read-only or open to others.
#include <sys/resource.h>

#include <csignal>

#include "tests/cache/child.hpp"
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

}  // namespace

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
  machine.run_sql("UPDATE artifacts SET data = substr(data, 1, 4000) WHERE length(data) > 4000");
  CHECK(best() == "v2");
}

TEST_CASE("damage to a row is a miss, and a rebuild mends it") {
  for (const char* damage : {
           "UPDATE artifacts SET data = x'00'",
           "UPDATE records SET data = substr(data, 1, 50)",
           "UPDATE records SET data = (SELECT data FROM artifacts)",
           "DELETE FROM artifacts",
           "UPDATE records SET body = x'00'",
           "DROP TABLE artifacts",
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
    CHECK_THAT(image.warnings, mentions("cannot use the cache in " + image.directory));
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
  CHECK_THAT(machine.warnings, mentions("cannot use the cache"));
  machine.add(large);
  CHECK(machine.serves(large));
  CHECK(machine.count(Counter::compiles) == 3);
  CHECK(machine.count(Counter::store_errors) == 1);
}

}  // namespace opkiln::cache::test
