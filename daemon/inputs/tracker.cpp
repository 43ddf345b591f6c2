#include "daemon/inputs/tracker.hpp"

#include <filesystem>

namespace opkiln::daemon {

IncludeWalk survey_includes(Roots roots, const std::vector<Source>& sources, const Words& defines) {
  for (Root& root : roots) {
    root.role = root.is_vast ? Root::source : root.role;  // Which no include searches.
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
  tracked.doubt.add({readings.has_assemblers ? "" : after.assembler_input});
  // A header that __has_include saw leaves no other trace when it goes.
  for (const auto& [path, stamp] : m_before.stamps()) {
    if (!file_stamp(path)) {
      tracked.doubt.spoil(path + " went away");
    }
    // gcc takes this in place of the header, and does not say so.
    if (std::filesystem::exists(path + ".gch")) {
      tracked.doubt.add({path + ".gch may stand in for its header"});
    }
  }
  for (const auto& [path, stamp] : after.stamps()) {
    const auto before = m_before.stamps().find(path);
    if (file_stamp(path) != stamp ||
        (before != m_before.stamps().end() ? before->second != stamp
                                           : stamp.changed_ns >= m_start_ns)) {
      tracked.doubt.spoil(path + " changed");
    }
  }
  return tracked;
}

std::string format_depfile(const std::string& target, const Words& paths) {
  std::string text = target + ":";
  for (std::string path : paths) {
    for (const auto& [plain, escaped] : {std::pair("$", "$$"), {" ", "\\ "}, {"#", "\\#"}}) {
      replace_all(path, plain, escaped);
    }
    text += " \\\n " + path;
  }
  return text + "\n";
}

Words parse_depfile(std::string_view text, const std::string& directory) {
  Words paths;
  std::string word;
  const auto end_word = [&] {
    if (!word.empty() && word != "-" && word != "<stdin>") {
      paths.push_back(absolute(word, directory));
    }
    word.clear();
  };
  text.remove_prefix(std::min(text.size(), text.find(": ") + 1));
  for (size_t at = 0; at < text.size(); ++at) {
    const std::string_view pair = text.substr(at, 2);
    if (pair == "\\ " || pair == "\\\t" || pair == "\\#" || pair == "$$") {
      word += text[++at];
    } else if (pair == "\\\n" || text[at] == ' ' || text[at] == '\n') {
      end_word();
    } else {
      word += text[at];
    }
  }
  end_word();
  return paths;
}

}  // namespace opkiln::daemon
