// A shared folder. It takes no lock and replaces only damaged files, so it is safe on NFS.
#include <fcntl.h>
#include <sys/stat.h>

#include <cerrno>
#include <filesystem>
#include <future>
#include <system_error>
#include <thread>

#include "base/file.hpp"
#include "cache/team/object_store.hpp"

namespace opkiln::cache {
namespace {

namespace fs = std::filesystem;

constexpr int k_folder_attempts = 3;
constexpr std::chrono::milliseconds k_stop_poll{100};

// Looking a path up again gets over a stale NFS handle.
template <class Work>
auto with_retries(const Work& work) {
  for (int attempt = 1;; ++attempt) {
    try {
      return work();
    } catch (const std::system_error& error) {
      const int code = error.code().value();
      if (attempt == k_folder_attempts || (code != ESTALE && code != EBUSY && code != ENOENT)) {
        throw RemoteFault(error.what());
      }
    }
  }
}

std::optional<std::string> read_object(const std::string& path, std::size_t limit) {
  try {
    File file(path, O_RDONLY);
    const std::uint64_t size = file.size();
    if (size > limit) {
      fail<BadData>("it has {} bytes, over the limit of {}", size, limit);
    }
    return file.read(size);
  } catch (const std::system_error& error) {
    if (error.code().value() != ENOENT) {
      throw;
    }
    return std::nullopt;
  }
}

// Everything takes its permissions from the root, not from the umask of whoever came first.
bool write_object(const fs::path& root, const fs::path& name, const std::string& bytes,
                  bool replace) {
  fs::create_directories(root);
  const fs::perms permissions = fs::status(root).permissions();
  fs::path folder = root;
  for (const fs::path& part : name.parent_path()) {
    folder /= part;
    if (fs::create_directory(folder)) {
      std::error_code unsupported;  // By some file systems, whose permissions are fixed.
      fs::permissions(folder, permissions, unsupported);
    }
  }
  PendingFile file(root / name, 0600);
  file.write(bytes);
  file.set_mode(static_cast<mode_t>(permissions) & 0644);
  if (!replace) {
    return file.create();
  }
  file.replace();
  return true;
}

class FolderStore : public ObjectStore {
 public:
  FolderStore(std::string root, const Patience& patience)
      : m_root(std::move(root)), m_patience(patience) {}

  std::optional<std::string> get(const std::string& name, std::size_t limit) override {
    return in_time([path = m_root + "/" + name, limit] { return read_object(path, limit); });
  }

  void put(const std::string& name, const std::string& bytes) override { claim(name, bytes); }

  void replace(const std::string& name, const std::string& bytes) override {
    in_time([root = m_root, name, bytes] { return write_object(root, name, bytes, true); });
  }

  bool claim(const std::string& name, const std::string& bytes) override {
    return in_time([root = m_root, name, bytes] { return write_object(root, name, bytes, false); });
  }

  bool is_taken(const std::string&) override { return false; }
  bool needs_index() const override { return false; }

 private:
  // A call on a dead NFS mount never returns, so it gets a thread that can be left behind.
  template <class Work>
  std::invoke_result_t<Work> in_time(Work work) const {
    std::packaged_task<std::invoke_result_t<Work>()> task(
        [owned = std::move(work)] { return with_retries(owned); });
    auto result = task.get_future();
    std::thread thread(std::move(task));
    while (Clock::now() < m_patience.deadline && !m_patience.stop.stop_requested()) {
      if (result.wait_until(std::min(m_patience.deadline, Clock::now() + k_stop_poll)) ==
          std::future_status::ready) {
        thread.join();
        return result.get();
      }
    }
    thread.detach();
    fail<RemoteFault>("it did not answer in time (see OPKILN_REMOTE_TIMEOUT)");
  }

  std::string m_root;
  const Patience& m_patience;
};

}  // namespace

std::unique_ptr<ObjectStore> open_folder_store(const Remote& remote, const Patience& patience) {
  return std::make_unique<FolderStore>(remote.root, patience);
}

}  // namespace opkiln::cache
