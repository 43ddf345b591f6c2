// stats, verify and gc. They open the store themselves, and start no daemon.
#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "cache/local/unpacked.hpp"
#include "daemon/cli/commands.hpp"
#include "daemon/cli/opened_store.hpp"
#include "daemon/cli/report.hpp"

namespace opkiln::daemon {
namespace {

using cache::Counter;

double hit_rate(const cache::Counters& counters) {
  const auto hits =
      static_cast<double>(counters[Counter::local_hits] + counters[Counter::remote_hits]);
  return hits == 0 ? 0 : hits / (hits + static_cast<double>(counters[Counter::compiles]));
}

double in_seconds(std::int64_t milliseconds) { return static_cast<double>(milliseconds) / 1000; }

void print_stats_json(const OpenedStore& opened, const cache::Usage& usage) {
  nlohmann::json report{{"directory", opened.settings.cache_dir},
                        {"records", usage.records},
                        {"size", usage.size},
                        {"max_size", opened.settings.max_size},
                        {"queued_uploads", usage.queued_uploads},
                        {"hit_rate", hit_rate(usage.counters)}};
  for (std::size_t index = 0; index < cache::k_counters.size(); ++index) {
    report[std::string(cache::k_counters[index].name)] = usage.counters.values[index];
  }
  report["jits"] = nlohmann::json::object();
  for (const auto& [jit, amounts] : usage.counters.of_jits) {
    for (const auto& [name, counter] : cache::k_jit_counters) {
      report["jits"][jit][std::string(name)] = amounts.*counter;
    }
  }
  print_json(report);
}

void print_stats_prometheus(const OpenedStore& opened, const cache::Usage& usage) {
  const auto metric = [](const std::string& name, std::string_view help, auto value) {
    fmt::print("# HELP opkiln_{0} {1}\n# TYPE opkiln_{0} {2}\nopkiln_{0} {3}\n", name, help,
               name.ends_with("_total") ? "counter" : "gauge", value);
  };
  for (std::size_t index = 0; index < cache::k_counters.size(); ++index) {
    const auto [name, help] = cache::k_counters[index];
    const std::int64_t value = usage.counters.values[index];
    if (name.ends_with("_ms")) {
      metric(fmt::format("{}_seconds_total", name.substr(0, name.rfind('_'))), help,
             in_seconds(value));
    } else {
      metric(fmt::format("{}_total", name), help, value);
    }
  }
  metric("records", "Records in the local cache", usage.records);
  metric("size_bytes", "Size of the local cache", usage.size);
  metric("max_size_bytes", "Size limit of the local cache", opened.settings.max_size);
  metric("queued_uploads", "Uploads waiting", usage.queued_uploads);
}

void print_stats_text(const OpenedStore& opened, const cache::Usage& usage) {
  const auto line = [](std::string_view label, const auto& value) {
    fmt::print("{:<52} {}\n", label, value);
  };
  line("Store", opened.settings.cache_dir);
  line("Size", fmt::format("{} of {}, in {} records", readable_size(usage.size),
                           readable_size(opened.settings.max_size), usage.records));
  line("Hit rate", fmt::format("{:.1f}%", 100 * hit_rate(usage.counters)));
  for (std::size_t index = 0; index < cache::k_counters.size(); ++index) {
    const auto [name, help] = cache::k_counters[index];
    const std::int64_t value = usage.counters.values[index];
    line(help, name.ends_with("_ms") ? fmt::format("{:.1f} s", in_seconds(value))
                                     : std::to_string(value));
  }
  line("Uploads waiting", usage.queued_uploads);
  for (const auto& [jit, amounts] : usage.counters.of_jits) {
    line("JIT " + jit, fmt::format("{} hits, {} compiles, {:.1f} s saved", amounts.hits,
                                   amounts.compiles, in_seconds(amounts.saved_ms)));
  }
}

int show_stats(const Invocation& invocation) {
  if (invocation.has("--json") && invocation.has("--prometheus")) {
    throw UsageError("choose one of --json and --prometheus");
  }
  OpenedStore opened(invocation.caller);
  const auto print = invocation.has("--json")         ? print_stats_json
                     : invocation.has("--prometheus") ? print_stats_prometheus
                                                      : print_stats_text;
  print(opened, opened.store.usage());
  return 0;
}

int verify_store(const Invocation& invocation) {
  OpenedStore opened(invocation.caller);
  const std::int64_t sound = opened.store.verify();
  if (invocation.has("--json")) {
    print_json({{"sound", sound}, {"damaged", opened.damage.size()}, {"faults", opened.damage}});
  } else {
    fmt::print("{} records are sound, and {} faults were found{}\n", sound, opened.damage.size(),
               opened.damage.empty() ? "." : ". What was dropped is rebuilt at its next load.");
  }
  return opened.damage.empty() ? 0 : 1;
}

int collect_garbage(const Invocation& invocation) {
  OpenedStore opened(invocation.caller);
  const std::int64_t evicted = opened.store.collect_garbage(opened.settings.max_size);
  const cache::Usage usage = opened.store.usage();
  const std::uint64_t limit = opened.settings.max_size;
  cache::trim_unpacked_files(opened.settings.cache_dir,
                             limit - std::min<std::uint64_t>(limit, usage.size));
  if (invocation.has("--json")) {
    print_json({{"evicted", evicted}, {"records", usage.records}, {"size", usage.size}});
  } else {
    fmt::print("Evicted {} records. {} remain, in {}.\n", evicted, usage.records,
               readable_size(usage.size));
  }
  return 0;
}

}  // namespace

std::vector<Subcommand> store_commands() {
  return {
      {"stats",
       "Show hits, compiles, time saved and errors",
       "opkiln stats\nopkiln stats --prometheus > opkiln.prom",
       {k_json_option, {"--prometheus", Option::flag, "Print Prometheus's text format"}},
       show_stats},
      {"verify",
       "Check every digest and signature in the local cache, and drop what is damaged",
       "opkiln verify",
       {k_json_option},
       verify_store},
      {"gc",
       "Shrink the local cache to OPKILN_MAX_SIZE, least recently used first",
       "opkiln gc\nOPKILN_MAX_SIZE=200M opkiln gc",
       {k_json_option},
       collect_garbage},
  };
}

}  // namespace opkiln::daemon
