// Turns what a compiler read into a record's inputs, unless files changed under it.
#pragma once

#include "daemon/build/request.hpp"
#include "daemon/inputs/depfile.hpp"
#include "daemon/inputs/include_walk.hpp"

namespace opkiln::daemon {

// What a compiler tells of its own inputs. Paths are absolute.
struct Readings {
  Words files;
  bool is_partial = false;      // It takes other branches than the real compile, or tells nothing.
  bool has_assemblers = false;  // `files` also has those that the assembler read.
  std::optional<std::vector<Directive>> header_tests;
  std::string untrackable;  // Why no record can cover them, if so.
};

struct TrackedInputs {
  std::string inputs;  // Encoded.
  UncacheableReason uncacheable;
  bool is_untraced = false;  // They lack a header that was tested for.
};

// All that these sources could include from `roots`, but for those that skip the prescan.
IncludeWalk survey_includes(Roots roots, const std::vector<Source>& sources, const Words& defines);

// Make one before the compiler starts.
class InputTracker {
 public:
  // `roots` are the user's, without the toolchain's.
  InputTracker(const Roots& roots, const std::vector<Source>& sources, const Words& defines);

  bool foresees_untraced() const { return !m_before.untraced.empty(); }

  TrackedInputs finish(const Roots& all_roots, const Readings& readings) const;

 private:
  const std::vector<Source>& m_sources;
  const Words& m_defines;
  IncludeWalk m_before;
  std::int64_t m_start_ns;
};

}  // namespace opkiln::daemon
