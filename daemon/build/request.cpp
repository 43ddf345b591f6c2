#include "daemon/build/request.hpp"

namespace opkiln::daemon {

void BuildRequest::complete(Built& built, std::uint64_t compile_ms) const {
  cache::Record& record = built.record;
  record.key = key.digest();
  record.key_parts = key.text();
  record.op = op;
  record.kind = kind;
  record.variant = variant;
  record.target = record.target.empty() ? target : record.target;
  record.artifact = cache::Digest::of(built.artifact);
  record.artifact_size = built.artifact.size();
  record.compile_ms = compile_ms;
  if (remake_key) {
    if (const auto changes = remake_key().differences(record.key_parts); !changes.empty()) {
      built.uncacheable.mark_input_changed(changes.front());
    }
  }
}

}  // namespace opkiln::daemon
