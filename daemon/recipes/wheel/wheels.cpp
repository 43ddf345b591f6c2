#include "daemon/recipes/wheel/wheels.hpp"

#include <climits>

#include "base/parallel_for.hpp"
#include "cache/details.hpp"
#include "cache/key_parts.hpp"
#include "cache/limits.hpp"
#include "daemon/build/scratch_dir.hpp"

namespace opkiln::daemon {
namespace {

// Not a RequestKey, whose format changes with the ABI of ops. That is nothing to a wheel.
std::string key_parts_of(const client::WheelKey& key) {
  return cache::encode_key_parts({{"format", "wheel 1"},
                                  {"source", key.source},
                                  {"settings", key.settings},
                                  {"torch", key.torch},
                                  {"Python", key.python}});
}

cache::Digest digest_of(const client::WheelKey& key) {
  return cache::Digest::of(key_parts_of(key));
}

Words in_order(Words words) {
  std::ranges::sort(words);
  return words;
}

// Its id covers the variables, the GPUs and the CPU features. As the fingerprint they also keep
// such wheels from counting against each other's limit.
cache::Record record_of(const client::WheelSpec& spec) {
  const client::WheelDetails& details = spec.details;
  return {.key = digest_of(spec.key),
          .fingerprint =
              cache::Digest::of(pack(details.variables) + pack(in_order(details.cpu_features))),
          .op = details.name,
          .kind = cache::k_wheel_kind,
          .variant = details.version,
          .target = join(in_order(details.gpus), " "),
          .toolchain = "torch " + spec.key.torch,
          .compile_ms = std::min<std::uint64_t>(spec.compile_ms, INT_MAX),
          .details = pack(client::StoredWheel{spec.key, details}),
          .key_parts = key_parts_of(spec.key),
          .version = 3,
          .compiler = cache::Compiler::foreign};
}

ListedWheels wheels_of_key(cache::Cache& cache, const Session& session, const cache::Digest& key,
                           cache::Lookup lookup) {
  ListedWheels wheels;
  for (const cache::ListedRecord& listed : cache.list_key(session.access, key, lookup)) {
    const cache::Record& record = listed.record;
    auto stored = cache::details_of<client::StoredWheel>(record);
    wheels.push_back({record.artifact.hex(), record.artifact_size, listed.is_local,
                      record.compile_ms, std::move(stored.key), std::move(stored.details)});
  }
  return wheels;
}

}  // namespace

ListedWheels find_wheels(cache::Cache& cache, const Session& session,
                         const client::WheelSpec& spec) {
  return wheels_of_key(cache, session, digest_of(spec.key),
                       spec.everywhere ? session.widest_lookup() : cache::Lookup::local);
}

ListedWheels wheels_named(cache::Cache& cache, const Session& session, const std::string& name) {
  std::set<cache::Digest> known = cache.keys_of_team_wheels(session.access, name);
  for (const cache::Record& record : cache.records_of_op(session.access, name)) {
    if (record.kind == cache::k_wheel_kind) {
      known.insert(record.key);
    }
  }
  const std::vector keys(known.begin(), known.end());
  std::vector<ListedWheels> by_key(keys.size());
  parallel_for(keys.size(), cache::k_transfers_at_once, [&](std::size_t index) {
    by_key[index] = wheels_of_key(cache, session, keys[index], cache::Lookup::everywhere);
  });
  ListedWheels wheels;
  std::ranges::for_each(by_key, [&](const ListedWheels& some) { append(wheels, some); });
  std::erase_if(wheels, [&](const client::ListedWheel& each) { return each.details.name != name; });
  std::ranges::partition(wheels, &client::ListedWheel::is_local);
  return wheels;
}

std::string fetch_wheel(cache::Cache& cache, const Session& session, const client::WheelSpec& spec,
                        std::shared_ptr<void>& lease) {
  const cache::Digest key = digest_of(spec.key);
  const auto is_wanted = [&](const cache::Record& record) {
    return record.artifact.hex() == spec.digest;
  };
  cache::Access access = session.access;
  // An offer reads the whole wheel twice, so it is made only if the team store lists none.
  access.offers_earlier =
      publishes(access) &&
      std::ranges::none_of(
          cache.list_key(access, key, cache::Lookup::everywhere),
          [&](auto& listed) { return listed.is_in_team && is_wanted(listed.record); });
  const auto folder = std::make_shared<ScratchDir>(session.caller);
  const std::string path = *folder / "fetched.whl";
  session.progress("fetching a wheel");
  // The alternative is a long build, so a team store that stumbles is tried for longer.
  const auto rank = [&](auto& record) {
    return is_wanted(record) ? std::optional(0) : std::nullopt;
  };
  if (!cache.find(access, key, rank, cache::Lookup::insistent, {.path = path})) {
    return "";
  }
  lease = folder;
  return path;
}

void keep_wheel(cache::Cache& cache, const Session& session, const client::WheelSpec& spec) {
  cache::Access access = session.access;
  access.withholds = !spec.publishes;
  session.progress("storing the wheel of " + spec.details.name);
  cache.add_file(access, record_of(spec), absolute(spec.path, session.caller.directory));
}

}  // namespace opkiln::daemon
