#include "daemon/inputs/tracker.hpp"

namespace opkiln::daemon {

IncludeWalk survey_includes(Roots roots, const std::vector<Source>& sources, const Words& defines) {
  for (Root& root : roots) {
    root.role = root.skips_prescan ? Root::source : root.role;  // Which no include searches.
  }
  IncludeWalk walk(roots);
  walk.walk(sources, defines);
  return walk;
}

InputTracker::InputTracker(const Roots& roots, const std::vector<Source>& sources,
                           const Words& defines)
    : m_sources(sources),
      m_defines(defines),
      m_before(survey_includes(roots, sources, defines)),
      m_start_ns(next_file_tick()) {}

// Stamps are compared where the file could be foreseen, since a file server's clock may differ
// from ours. For the rest, such as computed includes, the clock is all there is.
TrackedInputs InputTracker::finish(const Roots& all_roots, const Readings& readings) const {
  IncludeWalk after =
      readings.is_partial ? IncludeWalk(all_roots) : IncludeWalk(all_roots, readings.files);
  after.walk(m_sources, m_defines, readings.files);
  if (readings.header_tests) {
    after.add_tests(*readings.header_tests);
  }
  TrackedInputs tracked{
      encode_inputs(after.inputs()), {after.untrackable}, !after.untraced.empty()};
  tracked.uncacheable.add({readings.has_assemblers ? "" : after.assembler_input});
  tracked.uncacheable.add({readings.untrackable});
  // A header that __has_include saw leaves no other trace when it goes.
  for (const auto& [path, stamp] : m_before.stamps()) {
    if (!file_stamp(path)) {
      tracked.uncacheable.mark_input_changed(path + " went away");
    }
  }
  for (const auto& [path, stamp] : after.stamps()) {
    const auto before = m_before.stamps().find(path);
    const bool was_foreseen = before != m_before.stamps().end();
    FileStamp relinked = was_foreseen ? before->second : stamp;
    relinked.changed_ns = stamp.changed_ns;
    const bool is_touched = was_foreseen ? before->second != stamp : stamp.changed_ns >= m_start_ns;
    const bool has_changed =
        is_touched && (relinked != stamp || !was_only_linked(path, m_start_ns));
    if (has_changed || file_stamp(path) != stamp) {
      tracked.uncacheable.mark_input_changed(path + " changed");
    }
  }
  return tracked;
}

}  // namespace opkiln::daemon
