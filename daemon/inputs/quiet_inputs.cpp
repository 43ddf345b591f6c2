#include "daemon/inputs/quiet_inputs.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/inotify.h>
#include <sys/stat.h>

#include <algorithm>
#include <fstream>
#include <list>
#include <map>
#include <mutex>
#include <set>

#include "base/descriptor.hpp"
#include "base/file_stamps.hpp"
#include "base/file_systems.hpp"
#include "daemon/inputs/inputs.hpp"

namespace opkiln::daemon {
namespace {

constexpr size_t k_fewest_input_bytes = 512;  // About ten headers.
constexpr size_t k_most_quiet_bytes = 32 << 20;

// Editors and file servers need watches too.
size_t share_of_watches() {
  size_t limit = 0;
  std::ifstream("/proc/sys/fs/inotify/max_user_watches") >> limit;
  return limit / 8;
}

// Inputs that were as they should be when watching began.
struct QuietSet {
  std::string folder;
  std::string inputs;
  std::map<std::string, std::optional<FileStamp>> folders;  // With no stamp if unfit.
  std::set<int> watches;
  std::string unwatched;   // Encoded inputs.
  bool is_settled = true;  // No folder could change again and keep its stamp.

  bool has_same_folders() const {
    return std::ranges::all_of(folders, [](auto& known) {
      return !known.second || folder_stamp(known.first) == known.second;
    });
  }
};

class QuietSets {
 public:
  // The inputs that still need checking, if the rest are known to be unchanged.
  std::optional<std::string> unwatched(std::string_view inputs, const std::string& folder) {
    const std::lock_guard lock(m_mutex);
    const auto set = find(inputs, folder);
    return set == m_sets.end() ? std::nullopt : std::optional(set->unwatched);
  }

  void watch(std::string_view inputs, const std::string& folder, const InputCheck& check) {
    const std::lock_guard lock(m_mutex);
    const std::vector<Input> decoded = decode_inputs(inputs);
    const size_t files = std::ranges::count(decoded, Input::file, &Input::state);
    if (find(inputs, folder) != m_sets.end() || files > m_most_watches) {
      return;
    }
    m_bytes += inputs.size();
    if (!m_events || m_bytes > k_most_quiet_bytes || m_watches.size() + files > m_most_watches) {
      start_afresh();
    }
    QuietSet set{.folder = folder, .inputs = std::string(inputs)};
    for (const Input& input : decoded) {
      if (!start_watching(input, set)) {
        set.unwatched += encode_inputs({input});
      }
    }
    m_watches.insert(set.watches.begin(), set.watches.end());
    // A change from before its watch would go unreported.
    if (set.is_settled && !check(inputs)) {
      m_sets.push_back(std::move(set));
    }
  }

 private:
  std::list<QuietSet>::iterator find(std::string_view inputs, const std::string& folder) {
    drop_disturbed();
    const auto set = std::ranges::find_if(
        m_sets, [&](const QuietSet& it) { return it.folder == folder && it.inputs == inputs; });
    if (set != m_sets.end() && !set->has_same_folders()) {
      m_sets.erase(set);
      return m_sets.end();
    }
    return set;
  }

  void start_afresh() {
    m_sets.clear();
    m_watches.clear();
    m_bytes = 0;
    m_events = Descriptor(inotify_init1(IN_NONBLOCK | IN_CLOEXEC));
    m_mounts = Descriptor(open("/proc/self/mountinfo", O_RDONLY | O_CLOEXEC));
  }

  bool start_watching(const Input& input, QuietSet& set) {
    const std::string path = set.folder + "/" + input.place.name;
    const auto [folder, is_new] = set.folders.try_emplace(path.substr(0, path.rfind('/')));
    if (is_new && is_on_local_disk(folder->first)) {
      folder->second = folder_stamp(folder->first);
      set.is_settled &= !folder->second || has_settled(*folder->second, file_clock_ns());
    }
    struct stat info{};
    const bool exists = lstat(path.c_str(), &info) == 0;
    if (!folder->second || !m_mounts || input.state != Input::file) {
      return folder->second && m_mounts && !exists;
    }
    if (!S_ISREG(info.st_mode) || info.st_dev != folder->second->device ||
        is_open_for_writing(path)) {
      return false;
    }
    const int watch = inotify_add_watch(m_events.get(), path.c_str(),
                                        IN_MODIFY | IN_ATTRIB | IN_CLOSE_WRITE | IN_DONT_FOLLOW);
    if (watch >= 0) {
      set.watches.insert(watch);
    }
    return watch >= 0;
  }

  void drop_disturbed() {
    // A file can be mounted over with no word to it or to its folder.
    if (pollfd mounts{m_mounts.get(), POLLPRI, 0}; poll(&mounts, 1, 0) != 0) {
      m_sets.clear();
    }
    // Events of files carry no name.
    for (inotify_event event{}; read(m_events.get(), &event, sizeof event) > 0;) {
      const bool is_overflow = (event.mask & IN_Q_OVERFLOW) != 0;
      const int watch = event.wd;
      m_sets.remove_if(
          [&](const QuietSet& set) { return is_overflow || set.watches.contains(watch); });
    }
  }

  const size_t m_most_watches = share_of_watches();
  std::mutex m_mutex;
  Descriptor m_events;
  Descriptor m_mounts;
  std::list<QuietSet> m_sets;
  std::set<int> m_watches;
  size_t m_bytes = 0;
};

}  // namespace

std::optional<std::string> check_unless_quiet(std::string_view inputs, const std::string& folder,
                                              const InputCheck& check) {
  static QuietSets sets;
  if (inputs.size() < k_fewest_input_bytes) {
    return check(inputs);
  }
  if (const auto unwatched = sets.unwatched(inputs, folder)) {
    return check(*unwatched);
  }
  auto change = check(inputs);
  if (!change && is_on_local_disk(folder)) {
    sets.watch(inputs, folder, check);
  }
  return change;
}

}  // namespace opkiln::daemon
