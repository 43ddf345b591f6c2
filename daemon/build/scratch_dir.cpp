#include "daemon/build/scratch_dir.hpp"

#include <fcntl.h>
#include <sys/file.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>

#include "base/error.hpp"
#include "base/file.hpp"
#include "base/process_facts.hpp"
#include "client/protocol/folders.hpp"

namespace opkiln::daemon {
namespace {

namespace fs = std::filesystem;

// TMPDIR may be shared with other machines, whose locks we might not see.
std::string prefix_on_this_machine() { return "build-" + boot_id().substr(0, 8) + "-"; }

Descriptor open_folder(const std::string& path) {
  return Descriptor(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
}

bool take_lock(const Descriptor& folder) { return flock(folder.get(), LOCK_EX | LOCK_NB) == 0; }

void remove_abandoned(const std::string& parent, const std::string& prefix) {
  std::error_code ignored;
  for (const std::string& path : paths_in(parent)) {
    if (name_of(path).starts_with(prefix)) {
      if (const Descriptor folder = open_folder(path); take_lock(folder)) {
        fs::remove_all(path, ignored);
      }
    }
  }
}

}  // namespace

ScratchDir::ScratchDir(const client::Caller& caller) {
  const std::string parent = client::temporary_dir(caller);
  const std::string prefix = prefix_on_this_machine();
  remove_abandoned(parent, prefix);
  // Until it is locked, another build may take the new folder for an abandoned one.
  for (bool is_ours = false; !is_ours;) {
    m_path = fmt::format("{}/{}XXXXXX", parent, prefix);
    if (mkdtemp(m_path.data()) == nullptr) {
      fail("cannot make a build folder in {}: {}. Set TMPDIR to a folder with room.", parent,
           std::strerror(errno));
    }
    m_lock = open_folder(m_path);
    is_ours = (take_lock(m_lock) || errno != EWOULDBLOCK) && fs::exists(m_path);
  }
}

ScratchDir::~ScratchDir() {
  std::error_code ignored;
  fs::remove_all(m_path, ignored);
}

}  // namespace opkiln::daemon
