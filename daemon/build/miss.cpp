#include "daemon/build/miss.hpp"

namespace opkiln::daemon {
namespace {

std::string explain_miss(cache::Cache& cache, const Session& session, const BuildRequest& request) {
  std::vector<Verdict> verdicts;
  for (const cache::Record& record :
       cache.records_of_key(session.access, request.key.digest(), session.widest_lookup())) {
    Verdict verdict = request.verdict_on(session, record);
    verdicts.push_back(verdict.rank ? Verdict{.mismatch = "its artifact is missing or damaged"}
                                    : std::move(verdict));
  }
  if (verdicts.empty()) {
    for (const cache::Record& record : cache.records_of_op(session.access, request.op)) {
      const auto differences = request.key.differences(record.key_parts);
      const bool is_other_file = (request.kind == "command" || request.kind == "link") &&
                                 record.variant != request.variant;
      if (record.kind == request.kind && !is_other_file && !differences.empty()) {
        verdicts.push_back({.mismatch = join(differences, "; "),
                            .distance = static_cast<int>(differences.size())});
      }
    }
  }
  const std::string nearest = verdicts.empty()
                                  ? "nothing like it has been built, or signed by a trusted key"
                                  : std::ranges::min(verdicts, {}, &Verdict::distance).mismatch;
  const std::string failure = cache.team_failure(session.access);
  return failure.empty() ? nearest : verdicts.empty() ? failure : failure + "; " + nearest;
}

}  // namespace

Miss::Miss(cache::Cache& cache, const Session& session, const BuildRequest& request)
    : Miss(request, explain_miss(cache, session, request)) {}

Miss::Miss(const BuildRequest& request, const std::string& why)
    : Error(fmt::format("{} is not in the cache ({}), and OPKILN_NO_COMPILE is set.",
                        request.description(), why)),
      reason(why) {}

}  // namespace opkiln::daemon
