#include "daemon/build/miss.hpp"

namespace opkiln::daemon {
namespace {

std::string explain_miss(cache::Cache& cache, const Session& session, const Need& need) {
  std::vector<Verdict> verdicts;
  for (const cache::Record& record :
       cache.records_of_key(session.access, need.key.digest(), session.widest_lookup())) {
    Verdict verdict = need.verdict_on(session, record);
    verdicts.push_back(verdict.rank ? Verdict{.objection = "its artifact is missing or damaged"}
                                    : std::move(verdict));
  }
  if (verdicts.empty()) {
    for (const cache::Record& record : cache.records_of_op(session.access, need.op)) {
      const auto differences = need.key.differences(record.key_parts);
      if (record.kind == need.kind && !differences.empty()) {
        verdicts.push_back({.objection = join(differences, "; "),
                            .distance = static_cast<int>(differences.size())});
      }
    }
  }
  const std::string nearest = verdicts.empty()
                                  ? "nothing like it has been built, or signed by a trusted key"
                                  : std::ranges::min(verdicts, {}, &Verdict::distance).objection;
  const std::string trouble = cache.team_trouble(session.access);
  return trouble.empty() ? nearest : verdicts.empty() ? trouble : trouble + "; " + nearest;
}

}  // namespace

Miss::Miss(cache::Cache& cache, const Session& session, const Need& need)
    : Miss(need, explain_miss(cache, session, need)) {}

Miss::Miss(const Need& need, const std::string& why)
    : Error(ErrorKind::failure,
            fmt::format("{} is not in the cache ({}), and OPKILN_NO_COMPILE is set.",
                        need.description(), why)),
      missing(need.description()),
      reason(why) {}

}  // namespace opkiln::daemon
