// Withdrawals reach the stores of machines that only ever hit.
#include <thread>

#include "base/parallel_for.hpp"
#include "cache/limits.hpp"
#include "cache/team/inventory.hpp"
#include "tests/cache/scene.hpp"

namespace opkiln::cache::test {
namespace {

void withdraw(const Team& team, const Build& build) {
  Machine machine(team.publisher());
  Store store = machine.store();
  Inventory inventory(machine.access, store);
  std::vector<TeamRecord> chosen = inventory.records();
  std::erase_if(chosen, [&](auto& each) { return each.record->id() != build.record.id(); });
  REQUIRE(chosen.size() == 1);
  inventory.remove(chosen, true);
}

bool stops_serving(Machine& machine, const Build& build) {
  for (int attempt = 0; attempt < 3000 && machine.serves(build, Lookup::local); ++attempt) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return !machine.serves(build, Lookup::local);
}

TeamStore open_team(const Team& team) {
  return {Remote::of(team.publisher()), RetryPolicy::of(team.publisher(), 5, 5)};
}

}  // namespace

TEST_CASE("a running daemon drops what is withdrawn, wherever it has it") {
  const Team team;
  Build build("op");
  build.record.kind = GENERATE("host", "triton", "wheel");
  const Build other("other");
  team.publish(build);
  team.publish(other);
  Access often = team.reader();
  often.withdrawal_interval = std::chrono::milliseconds(20);
  Machine fetcher(often);
  Machine builder(often);
  builder.add(build);
  Machine image;
  image.add(build);
  image.cache.reset();
  often.base_cache = image.directory;
  Machine container(often);
  for (Machine* machine : {&fetcher, &builder, &container}) {
    REQUIRE(machine->serves(build));
    REQUIRE(machine->serves(other));
  }
  withdraw(team, build);
  for (Machine* machine : {&fetcher, &builder, &container}) {
    CHECK(stops_serving(*machine, build));
    CHECK(machine->serves(other, Lookup::local));
  }
  CHECK(fetcher.usage().records == 1);
}

TEST_CASE("what is built anew after a withdrawal stays on its machine") {
  const Team team;
  const Build build("op");
  team.publish(build);
  withdraw(team, build);
  Machine machine(team.publisher());
  CHECK_FALSE(machine.serves(build));
  machine.add(build);
  CHECK_THAT(machine.cache->finish_uploads(machine.access).at(0), mentions("withdrawn"));
  machine.restart();
  CHECK(machine.serves(build, Lookup::local));
  CHECK_FALSE(Machine(team.reader()).serves(build));
}

TEST_CASE("the list of withdrawals alone removes nothing") {
  const Team team;
  const Build build("op");
  team.publish(build);
  Machine machine(team.reader());
  REQUIRE(machine.serves(build));
  open_team(team).amend_list(k_withdrawals_list,
                             {withdrawal_item(withdrawal_of(build.record)), "junk"}, {}, team.key);
  machine.restart();
  CHECK(machine.serves(build, Lookup::local));
}

TEST_CASE("a full catalog keeps its withdrawals") {
  const Build build("op");
  const std::string withdrawal = encode_record(withdrawal_of(build.record));
  Catalog catalog{.records = {{.body = withdrawal}}};
  for (std::size_t count = 0; count < k_max_records_per_key + 5; ++count) {
    catalog.add({.body = encode_record(build.record)});
  }
  CHECK(catalog.records.size() == k_max_records_per_key);
  CHECK(catalog.records.front().body == withdrawal);
}

TEST_CASE("a list loses no item when many amend it at once") {
  const Team team;
  parallel_for(24, 8, [&](std::size_t index) {
    open_team(team).amend_list("numbers", {std::to_string(index)}, {}, team.key);
  });
  open_team(team).amend_list("numbers", {}, {"7"}, team.key);
  const std::set<std::string> items = open_team(team).read_list("numbers");
  CHECK(items.size() == 23);
  CHECK_FALSE(items.contains("7"));
}

}  // namespace opkiln::cache::test
