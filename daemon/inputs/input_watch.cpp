#include "daemon/inputs/input_watch.hpp"

#include <filesystem>
#include <thread>

#include "client/text.hpp"

namespace opkiln::daemon {

InputWatch::InputWatch(const Roots& roots, std::vector<Source> sources,
                       const std::vector<std::string>& defines)
    : m_sources(std::move(sources)) {
  m_untrackable_define = untrackable_define(defines);
  IncludeWalk before(roots);
  before.walk(m_sources);
  m_stamps_before = before.stamps();
  // Lets the clock tick on, so that a write from now on cannot get the stamp of one just made.
  for (const std::int64_t now = file_clock_ns(); (m_start_ns = file_clock_ns()) == now;) {
    std::this_thread::sleep_for(std::chrono::microseconds(250));
  }
}

// Stamps are compared where the file could be foreseen, since a file server's clock may differ
// from ours. For the rest, such as computed includes, the clock is all there is.
TrackedInputs InputWatch::finish(const Roots& all_roots,
                                 const std::vector<std::string>& files_read) const {
  IncludeWalk after(all_roots, files_read);
  after.walk(m_sources);
  after.walk_unreached(files_read);
  TrackedInputs tracked{after.inputs(),
                        m_untrackable_define.empty() ? after.untrackable() : m_untrackable_define};
  for (const auto& [path, stamp] : after.stamps()) {
    const auto before = m_stamps_before.find(path);
    const bool was_touched =
        before != m_stamps_before.end() ? before->second != stamp : stamp.changed_ns >= m_start_ns;
    if (was_touched || file_stamp(path) != stamp) {
      tracked.unrepeatable = path + " changed while it was compiled";
    }
  }
  // A header that __has_include saw leaves no other trace when it goes.
  for (const auto& [path, stamp] : m_stamps_before) {
    if (!file_stamp(path)) {
      tracked.unrepeatable = path + " went away while it was compiled";
    }
    // gcc takes this in place of the header, and does not say so.
    if (std::filesystem::exists(path + ".gch")) {
      tracked.unrepeatable = path + ".gch may stand in for its header";
    }
  }
  return tracked;
}

std::vector<std::string> parse_depfile(std::string_view text, const std::string& directory) {
  std::vector<std::string> paths;
  std::string word;
  const auto end_word = [&] {
    if (!word.empty() && word != "-" && word != "<stdin>") {
      paths.push_back(client::absolute(word, directory));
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
