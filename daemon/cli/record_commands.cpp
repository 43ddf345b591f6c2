// ls and rm, for the local store and the team's.
#include <charconv>
#include <ctime>

#include "cache/details.hpp"
#include "cache/team/inventory.hpp"
#include "cache/team/withdrawals.hpp"
#include "cache/trust.hpp"
#include "client/protocol/wheels.hpp"
#include "daemon/build/session.hpp"
#include "daemon/cli/commands.hpp"
#include "daemon/cli/opened_store.hpp"
#include "daemon/cli/record_names.hpp"
#include "daemon/cli/report.hpp"

namespace opkiln::daemon {
namespace {

std::string local_time(std::time_t seconds) {
  std::tm parts{};
  std::array<char, 32> text{};
  std::strftime(text.data(), text.size(), "%F %R", localtime_r(&seconds, &parts));
  return text.data();
}

std::time_t last_used(const cache::Row& row) { return row.use.time / 1'000'000; }

nlohmann::json describe_record(const cache::Record& record, const std::string& signer) {
  return {{"id", record.id().hex()},
          {"op", record.op},
          {"kind", record.kind},
          {"variant", record.variant},
          {"target", record.target},
          {"toolchain", record.toolchain},
          {"key", record.key.hex()},
          {"artifact", record.artifact.hex()},
          {"size", record.artifact_size},
          {"compile_ms", record.compile_ms},
          {"libraries", record.requirements.libraries},
          {"signer", signer.empty() ? nlohmann::json() : nlohmann::json(cache::key_id(signer))}};
}

// What a wheel is for. Null for any other record, and for an untrusted one that cannot be read.
nlohmann::json describe_wheel(const cache::Record& record) try {
  if (!cache::has_details<client::StoredWheel>(record)) {
    return {};
  }
  const auto [key, details] = cache::details_of<client::StoredWheel>(record);
  return {{"version", details.version},   {"file_name", details.file_name},
          {"torch", key.torch},           {"python", key.python},
          {"gpus", details.gpus},         {"targets", details.targets},
          {"glibc", details.glibc},       {"cpu_features", details.cpu_features},
          {"private", record.is_withheld}};
} catch (const BadData&) {
  return {};
}

std::string wheel_summary(const nlohmann::json& wheel) {
  const Words gpus = wheel["gpus"];
  return fmt::format("{} for torch {}, {}, {}{}", wheel["version"].get<std::string>(),
                     wheel["torch"].get<std::string>(), wheel["python"].get<std::string>(),
                     gpus.empty() ? "no GPU" : join(gpus, " "),
                     wheel["private"].get<bool>() ? " (private)" : "");
}

// A table as it goes, or JSON at the end.
class RecordListing {
 public:
  RecordListing(bool as_json, const char* time_heading) : m_as_json(as_json) {
    if (!as_json) {
      fmt::print(k_line, "OP", "KIND", "TARGET", "TOOLCHAIN", "SIZE", time_heading, "BUILT BY",
                 "ID", "VARIANT");
    }
  }

  void add(const cache::Record& record, const std::string& signer, std::time_t time,
           const nlohmann::json& more) {
    const nlohmann::json wheel = describe_wheel(record);
    const bool is_wheel = !wheel.is_null();
    if (m_as_json) {
      m_rows.emplace_back(describe_record(record, signer)).update(more);
      if (is_wheel) {
        m_rows.back()["wheel"] = wheel;
      }
      return;
    }
    std::string line = fmt::format(
        k_line, record.op, record.kind, is_wheel ? "" : record.target,
        is_wheel ? "" : record.toolchain, readable_size(record.artifact_size),
        time == 0 ? "" : local_time(time), signer.empty() ? "this machine" : cache::key_id(signer),
        record.id().hex().substr(0, 12),
        (is_wheel ? wheel_summary(wheel) : record.variant) +
            (more.value("trusted", true) ? "" : " (not trusted)"));
    // A stranger's text must not steer the terminal.
    std::replace_if(
        line.begin(), line.end() - 1, [](unsigned char byte) { return byte < ' '; }, '?');
    fmt::print("{}", line);
  }

  int finish() const {
    if (m_as_json) {
      print_json(m_rows);
    }
    return 0;
  }

 private:
  static constexpr const char* k_line =
      "{:<16} {:<10} {:<11} {:<18} {:>10}  {:<16}  {:<16}  {:<12}  {}\n";

  bool m_as_json;
  nlohmann::json m_rows = nlohmann::json::array();
};

// The records that a command line names.
class Selection {
 public:
  explicit Selection(const Invocation& invocation) : m_names(invocation.all("NAME")) {
    if (invocation.has("--older-than")) {
      const std::string text = invocation.last("--older-than");
      const std::map<std::string, int> units{{"s", 1}, {"m", 60}, {"h", 3600}, {"d", 86400}};
      std::uint32_t count = 0;
      const auto [unit, error] = std::from_chars(text.data(), text.data() + text.size(), count);
      if (error != std::errc() || !units.contains(unit)) {
        throw UsageError(
            fmt::format("--older-than is '{}', but must be like 90d, 12h, 30m or 5s.", text));
      }
      m_before = std::time(nullptr) - std::time_t{count} * units.at(unit);
    }
  }

  // Only its id names a withdrawal, so that none is lifted by accident.
  bool has(const cache::Record& record, std::time_t time, bool spares_withdrawals) {
    const bool needs_id = spares_withdrawals && cache::is_withdrawal(record);
    const bool is_named = m_names.empty() ? !needs_id : m_names.has(record, needs_id);
    return is_named && (!m_before || (time != 0 && time < *m_before));
  }

  void require_all_met(const char* listing) const { m_names.require_all_met("removed", listing); }

 private:
  RecordNames m_names;
  std::optional<std::time_t> m_before;
};

// Runs a command on the caller's team store.
int with_inventory(
    const Invocation& invocation,
    const std::function<int(cache::Inventory&, const cache::Access&, cache::Store&)>& work) {
  const Session session(invocation.caller, Purpose::serve);
  if (session.settings.remote.empty()) {
    fail("--remote needs a remote cache. Set OPKILN_REMOTE.");
  }
  OpenedStore opened(invocation.caller);
  try {
    cache::Inventory inventory(session.access, opened.store, SIZE_MAX,
                               transformed(invocation.all("NAME"), normalized_package_name));
    if (!inventory.can_list()) {
      session.access.warn(
          "the remote cache gives no listing (that takes s3:ListBucket, or nginx's autoindex), so "
          "only the named packages' wheels and what this machine has also cached were looked up");
    }
    return work(inventory, session.access, opened.store);
  } catch (const cache::RemoteFault& fault) {
    fail("cannot use the remote cache {}: {}.", cache::Remote::of(session.access).root,
         fault.what());
  }
}

int list_records(const Invocation& invocation) {
  Selection selection(invocation);
  if (invocation.has("--remote")) {
    return with_inventory(
        invocation, [&](cache::Inventory& inventory, const cache::Access& access, cache::Store&) {
          cache::Trust trust(access);
          RecordListing listing(invocation.has("--json"), "PUBLISHED");
          for (const auto& [record, signature, time] : inventory.records()) {
            if (selection.has(*record, time, false)) {
              listing.add(*record, signature.signer, time,
                          {{"published", time}, {"trusted", trust.has(signature.signer)}});
            }
          }
          return listing.finish();
        });
  }
  OpenedStore opened(invocation.caller);
  RecordListing listing(invocation.has("--json"), "LAST USED");
  opened.store.for_each_row([&](const cache::Row& row) {
    if (selection.has(*row.record, last_used(row), false)) {
      listing.add(*row.record, row.signature.signer, last_used(row),
                  {{"prewarmed", row.use.prewarmed}, {"last_used", last_used(row)}});
    }
  });
  return listing.finish();
}

int remove_from_team(cache::Inventory& inventory, const cache::Access& access, cache::Store& local,
                     Selection& selection, bool is_pruning) {
  const auto chosen = filtered(inventory.records(), [&](const auto& each) {
    return selection.has(*each.record, each.published, true);
  });
  selection.require_all_met("opkiln ls --remote");
  const bool withdraws = !is_pruning && std::ranges::any_of(chosen, [](const auto& each) {
    return !cache::is_withdrawal(*each.record);
  });
  if (withdraws && access.signing_key.empty()) {
    fail("a withdrawal is signed. Set OPKILN_SIGNING_KEY to a key that the team trusts.");
  }
  const size_t kept = inventory.remove(chosen, withdraws);
  for (const cache::TeamRecord& each : chosen) {
    if (withdraws && !cache::is_withdrawal(*each.record)) {
      cache::drop_withdrawn(local, each.record->key, {each.record->id().hex()});
    }
  }
  fmt::print("{} {} records.{}\n", withdraws ? "Withdrew" : "Removed", chosen.size(),
             withdraws ? " Machines that have them drop them within five minutes." : "");
  if (kept > 0) {
    fmt::print("{} artifacts stay, since this remote cache or user cannot list or delete.\n", kept);
  }
  return 0;
}

int remove_records(const Invocation& invocation) {
  if (!invocation.has("NAME") && !invocation.has("--older-than")) {
    throw UsageError("name an op or an id, or give --older-than");
  }
  Selection selection(invocation);
  if (invocation.has("--remote")) {
    return with_inventory(invocation, [&](cache::Inventory& inventory, const cache::Access& access,
                                          cache::Store& local) {
      return remove_from_team(inventory, access, local, selection, invocation.has("--older-than"));
    });
  }
  OpenedStore opened(invocation.caller);
  std::vector<cache::Row> chosen;
  opened.store.for_each_row([&](const cache::Row& row) {
    if (selection.has(*row.record, last_used(row), true)) {
      chosen.push_back(row);
    }
  });
  selection.require_all_met("opkiln ls");
  std::ranges::for_each(chosen, [&](const cache::Row& row) { opened.store.remove(row); });
  fmt::print("Removed {} records.\n", chosen.size());
  return 0;
}

}  // namespace

std::vector<Subcommand> record_commands() {
  const std::vector<Option> choosing{
      {"NAME", Option::values, "An op's or a package's name, or a record's id"},
      {"--remote", Option::flag, "In the remote cache"},
      {"--older-than", Option::value, "Last used, or published, that long ago, such as 90d"}};
  return {
      {"ls", "List the local cache or the remote one, newest first",
       "opkiln ls\nopkiln ls --remote flash_attn\nopkiln ls --json",
       choosing + std::vector{k_json_option}, list_records},
      {"rm", "Remove records from the local cache, or withdraw them from the remote one",
       "opkiln rm my_op\nopkiln rm --remote 3fa94c01b7e2\nopkiln rm --remote --older-than 90d",
       choosing, remove_records},
  };
}

}  // namespace opkiln::daemon
