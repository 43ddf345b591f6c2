#include "cache/bundle.hpp"

#include "tests/cache/scene.hpp"

namespace opkiln::cache::test {

TEST_CASE("an import is all or nothing") {
  const Team team;
  Machine source({.signing_key = team.folder / "team.key"});
  source.add(Build("first", "x86-64", 20));
  source.add(Build("second", "x86-64", 20));
  Store exported = source.store();
  const std::string path = team.folder / "ops.bundle";
  CHECK_THROWS_WITH(export_bundle(exported, {}, path), mentions("OPKILN_SIGNING_KEY"));
  CHECK_FALSE(fs::exists(path));
  REQUIRE(export_bundle(exported, source.access, path).count() == 2);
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

}  // namespace opkiln::cache::test
