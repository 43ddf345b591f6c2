// Threads and processes on one local store.
#include <csignal>
#include <future>

#include "tests/cache/child.hpp"
#include "tests/cache/scene.hpp"

namespace opkiln::cache::test {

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

TEST_CASE("threads that add, hit, evict and upload are served nothing wrong") {
  constexpr int threads = 4;
  constexpr int builds = 30;
  const Team team;
  Machine machine(team.publisher());
  machine.access.max_size = 150'000;
  machine.access.remote_timeout = std::chrono::seconds(60);
  std::vector<std::future<void>> jobs;
  for (int thread = 0; thread < threads; ++thread) {
    jobs.push_back(std::async(std::launch::async, [&, thread] {
      for (int index = 0; index < builds; ++index) {
        const Build build(std::to_string((index + thread) % builds), "x86-64", 10'000);
        if (!machine.serves(build)) {
          machine.add(build);
        }
        if (index % threads == thread) {
          machine.cache->flush();
        }
      }
    }));
  }
  for (std::future<void>& job : jobs) {
    CHECK_NOTHROW(job.get());
  }
  machine.cache->finish_uploads(machine.access);
  const Usage usage = machine.usage();
  const Counters& counters = usage.counters;
  CHECK(counters[Counter::compiles] + counters[Counter::local_hits] +
            counters[Counter::remote_hits] ==
        threads * builds);
  CHECK(counters[Counter::evictions] > 0);
  CHECK(counters[Counter::damaged] == 0);
  CHECK(machine.store().verify() == usage.records);
  CHECK(machine.warnings.empty());
}

}  // namespace opkiln::cache::test
