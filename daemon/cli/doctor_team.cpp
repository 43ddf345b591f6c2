// The team store, as this caller finds it.
#include <nlohmann/json.hpp>

#include "cache/team/inventory.hpp"
#include "cache/trust.hpp"
#include "daemon/build/session.hpp"
#include "daemon/cli/doctor.hpp"
#include "daemon/cli/opened_store.hpp"

namespace opkiln::daemon {
namespace {

constexpr size_t k_sampled_keys = 128;
constexpr const char* k_probe_name = "v1/probe";

// Only a publisher writes. It never makes the store's own folder, whose name may be mistyped.
Words probe_rights(DoctorSection& section, const cache::Remote& remote,
                   const cache::Access& access) {
  const auto objects = cache::ObjectStore::open(remote, cache::RetryPolicy::of(access, 1, 1));
  const auto read_probe = [&] {
    const auto probe = objects->get(k_probe_name, 1024);
    return probe ? probe->bytes.text() : "";
  };
  read_probe();
  const cache::Remark remark = objects->remark();
  if (!remark.text.empty() && !remark.is_usual) {
    throw cache::RemoteFault(remark.text);
  }
  Words rights = remark.text.empty() ? Words{"read"} : Words{};
  try {
    if (publishes(access)) {
      objects->replace(k_probe_name, std::string("opkiln doctor"));
      rights = read_probe().empty() ? Words{"write"} : Words{"read", "write"};
      if (rights.size() == 1) {
        throw cache::RemoteFault("it does not serve what was just uploaded (may this user read?)");
      }
    }
  } catch (const cache::RemoteFault& fault) {
    section.problems.push_back(fmt::format("cannot publish to {}: {}.", remote.root, fault.what()));
  }
  return rights;
}

void show_signers(DoctorSection& section, const cache::Inventory& inventory,
                  const cache::Access& access) {
  std::map<std::string, int> counts;
  for (const cache::TeamRecord& each : inventory.records()) {
    ++counts[each.signature.signer];
  }
  cache::Trust trust(access);
  section.json["signers"] = nlohmann::json::array();
  for (const auto& [signer, count] : counts) {
    section.json["signers"].push_back(
        {{"key", cache::key_id(signer)}, {"records", count}, {"trusted", trust.has(signer)}});
    section.rows.emplace_back(
        "signer", fmt::format("{}, {}trusted, of {} of the records sampled", cache::key_id(signer),
                              trust.has(signer) ? "" : "not ", count));
  }
  if (!counts.empty() && !publishes(access) &&
      std::ranges::none_of(counts, [&](auto& each) { return trust.has(each.first); })) {
    section.problems.emplace_back(
        "no signer in the remote cache is trusted. Add their .pub files to OPKILN_TRUSTED_KEYS.");
  }
}

}  // namespace

void examine_team(DoctorSection& section) {
  if (section.settings.remote.empty()) {
    section.rows.emplace_back("address", "none; OPKILN_REMOTE names one");
    return;
  }
  cache::Access access = Session(section.caller, Purpose::serve).access;
  access.warn = nullptr;
  cache::Remote remote = cache::Remote::of(access);
  Words rights;
  try {
    remote = cache::Remote::signed_in(access);
    note(section, "address", remote.root);
    const bool is_s3 = remote.kind == cache::Remote::Kind::s3;
    note(section, "identity",
         remote.who.empty() ? "anonymous"
         : is_s3            ? fmt::format("{}, whose key ends in {}, for {}", remote.who,
                                          remote.user.substr(remote.user.size() * 3 / 4), remote.region)
                            : remote.who);
    rights = probe_rights(section, remote, access);
    OpenedStore opened(section.caller);
    const cache::Inventory inventory(access, opened.store, k_sampled_keys);
    if (rights.empty() && !inventory.records().empty()) {
      rights = {"read"};
    }
    append(rights, inventory.can_list() ? Words{"list"} : Words{});
    section.json["rights"] = rights;
    section.rows.emplace_back(
        "rights", rights.empty() ? "unknown: it denied access, as it may for what is absent"
                                 : join(rights, ", "));
    show_signers(section, inventory, access);
  } catch (const cache::RemoteFault& fault) {
    section.problems.push_back(fmt::format(
        "cannot use the remote cache {}: {}. Check OPKILN_REMOTE.", remote.root, fault.what()));
  }
}

}  // namespace opkiln::daemon
