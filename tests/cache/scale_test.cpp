// A large store answers as a small one does.
#include <sqlite3.h>

#include <ctime>
#include <mutex>
#include <random>

#include "cache/compression.hpp"
#include "tests/cache/scene.hpp"

namespace opkiln::cache::test {
namespace {

std::optional<int> any_record(const Record&) { return 0; }

// Artifacts are padded with zeros to `size`.
void fill(Store store, int records, std::size_t size) {
  store.write([&](Connection& connection) {
    for (int index = 0; index < records; ++index) {
      Build build(std::to_string(index));
      build.artifact.resize(build.record.artifact_size = size);
      build.record.artifact = Digest::of(build.artifact);
      NewRow added(build.record, compress(build.artifact), {}, false);
      tables::insert(connection, added);
    }
  });
}

// The most pages that any run of each statement asked for, on the connections opened meanwhile.
struct PageCounter {
  static inline std::mutex mutex;
  static inline std::map<std::string, int> most_pages;

  PageCounter() {
    most_pages.clear();
    sqlite3_auto_extension(reinterpret_cast<void (*)()>(watch));
  }
  ~PageCounter() { sqlite3_reset_auto_extension(); }

  static int watch(sqlite3* connection, const char**, const void*) {
    return sqlite3_trace_v2(connection, SQLITE_TRACE_PROFILE, note, connection);
  }

  static int note(unsigned, void* connection, void* statement, void*) {
    int pages = 0;
    for (const int kind : {SQLITE_DBSTATUS_CACHE_HIT, SQLITE_DBSTATUS_CACHE_MISS}) {
      int since_last = 0;
      int unused = 0;
      sqlite3_db_status(static_cast<sqlite3*>(connection), kind, &since_last, &unused, 1);
      pages += since_last;
    }
    const std::lock_guard lock(mutex);
    int& most = most_pages[sqlite3_sql(static_cast<sqlite3_stmt*>(statement))];
    most = std::max(most, pages);
    return 0;
  }
};

}  // namespace

TEST_CASE("no statement of an open, hit, miss, build, upload, eviction or report scans the store") {
  const auto pages_read = [](int records) {
    const Team team;
    Machine machine(team.publisher());
    fill(machine.store(), records, 200);
    machine.access.max_size = machine.usage().size;
    const PageCounter counter;
    machine.restart();
    machine.cache->find(machine.access, Digest::of("7"), any_record, Lookup::local).value();
    CHECK_FALSE(machine.serves(Build("new")));
    CHECK(machine.cache->records_of_op(machine.access, "7").size() == 1);
    machine.add(Build("new", "x86-64", 10'000));
    CHECK(machine.cache->finish_uploads(machine.access).empty());
    CHECK(machine.count(Counter::evictions) > 0);
    CHECK(machine.count(Counter::uploads) == 1);
    machine.cache.reset();
    return PageCounter::most_pages;
  };
  const std::map<std::string, int> small = pages_read(100);
  const std::map<std::string, int> large = pages_read(10'000);
  CHECK(large.size() > 15);
  for (const auto& [statement, pages] : large) {
    CAPTURE(statement);
    CHECK(pages <= 2 * small.at(statement) + 8);  // Each tree is a level or two deeper.
  }
}

// The rest is for tests/bench/bench_store.py.

// Prints the records in the store, those in use, and the CPU seconds of a hit.
TEST_CASE("time hits in a small and a large store", "[.scale]") {
  constexpr int hits = 2000;
  std::minstd_rand random;
  const auto time_hits = [&](Machine& machine, int records, int in_use) {
    const std::clock_t start = std::clock();
    for (int hit = 0; hit < hits; ++hit) {
      const Digest key = Digest::of(std::to_string(random() % in_use * (records / in_use)));
      machine.cache->find(machine.access, key, any_record, Lookup::local).value();
    }
    const double time = static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
    fmt::print("hit {} {} {}\n", records, in_use, time / hits);
    machine.cache->flush();
  };
  Machine small;
  Machine large;
  fill(small.store(), 100, 8192);
  fill(large.store(), 100'000, 8192);
  for (int round = 0; round < 15; ++round) {
    time_hits(small, 100, 100);
    time_hits(large, 100'000, 100);
    time_hits(large, 100'000, 100'000);
  }
}

TEST_CASE("copy the build of op.cpp with N=1000000 for the next values of N", "[.copies]") {
  Store store(std::getenv("OPKILN_CACHE_DIR"), StoreMode::writable, [](const std::string&) {});
  const Row original = store.latest_rows_of_op("op.cpp").at(0);
  std::string library;
  REQUIRE(store.pour_artifact(original, [&](std::string_view piece) { library += piece; }));
  const int copies = std::stoi(std::getenv("COPIES"));
  store.write([&](Connection& connection) {
    for (int index = 1; index < copies; ++index) {
      const std::string define = "N=" + std::to_string(1'000'000 + index);
      const std::string artifact = library + define;
      Record record = *original.record;
      record.key_parts.replace(record.key_parts.find("N=1000000"), define.size(), define);
      record.key = Digest::of(record.key_parts);
      record.artifact = Digest::of(artifact);
      record.artifact_size = artifact.size();
      NewRow added(record, compress(artifact), {}, false);
      tables::insert(connection, added);
    }
  });
  store.flush();
  CHECK(store.usage().records == copies);
}

}  // namespace opkiln::cache::test
