// A shared folder. It takes no lock and files appear whole, so it is safe on NFS.
#include <fcntl.h>

#include <atomic>
#include <cerrno>
#include <filesystem>
#include <future>
#include <system_error>
#include <thread>

#include "base/file.hpp"
#include "base/file_stamps.hpp"
#include "cache/team/object_store.hpp"

namespace opkiln::cache {
namespace {

namespace fs = std::filesystem;

constexpr int k_folder_attempts = 3;
constexpr std::chrono::milliseconds k_stop_poll{50};
constexpr std::size_t k_folder_piece_size = 256 << 10;

// Counts the steps of a call, to tell a slow mount from a dead one.
using Steps = std::atomic<std::uint64_t>;

// Looking a path up again gets over a stale NFS handle.
template <class Work>
auto with_retries(const Work& work, Steps& steps) {
  for (int attempt = 1;; ++attempt) {
    try {
      return work(steps);
    } catch (const std::system_error& error) {
      const int code = error.code().value();
      if (attempt == k_folder_attempts || (code != ESTALE && code != EBUSY && code != ENOENT)) {
        throw RemoteFault(error.what());
      }
    }
  }
}

std::optional<StoredObject> read_object(const std::string& path, std::size_t limit, Spool into,
                                        Steps& steps) {
  try {
    File file(path, O_RDONLY);
    const std::uint64_t size = file.size();
    if (size > limit) {
      fail<BadData>("it has {} bytes, over the limit of {}", size, limit);
    }
    for (std::uint64_t offset = 0; offset < size; offset += k_folder_piece_size, ++steps) {
      into.append(file.read(std::min<std::uint64_t>(k_folder_piece_size, size - offset)));
    }
    return StoredObject{std::move(into),
                        file_stamp(path).value_or(FileStamp{}).modified_ns / 1'000'000'000};
  } catch (const std::system_error& error) {
    if (error.code().value() != ENOENT) {
      throw;
    }
    return std::nullopt;
  }
}

// Everything takes its permissions from the root, not from the umask of whoever came first.
bool write_object(const fs::path& root, const fs::path& name, const Spool& bytes, bool replace,
                  Steps& steps) {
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
  bytes.pour_into([&](std::string_view piece) {
    // Otherwise the last sync would send all of it, and look like a stall.
    if (steps++ > 0) {
      file.sync();
    }
    file.write(piece);
  });
  file.set_mode(static_cast<mode_t>(permissions) & 0644);
  if (!replace) {
    return file.create();
  }
  file.replace();
  return true;
}

class FolderStore : public ObjectStore {
 public:
  FolderStore(std::string root, RetryPolicy retry_policy)
      : m_root(std::move(root)), m_retry_policy(std::move(retry_policy)) {}

  std::optional<StoredObject> get(const std::string& name, std::size_t limit, Spool into) override {
    auto object = in_time([path = m_root + "/" + name, limit, into](Steps& steps) {
      return read_object(path, limit, into, steps);
    });
    if (!object && !in_time([root = m_root](Steps&) { return fs::exists(root); })) {
      note({"there is no such folder"});
    }
    return object;
  }

  void put(const std::string& name, const Spool& bytes) override { write(name, bytes, false); }
  void replace(const std::string& name, const Spool& bytes) override { write(name, bytes, true); }

  bool remove(const std::string& name) override {
    in_time([path = m_root + "/" + name](Steps&) { return fs::remove(path); });
    return true;
  }

  bool claim(const std::string& name, const std::string& bytes) override {
    return write(name, bytes, false);
  }

  bool is_contested(const std::string&) override { return false; }
  bool is_taken(const std::string&) override { return false; }
  void release(const std::string& name) override { remove(name); }

  std::optional<Words> list(const std::string& folder) override {
    return in_time([path = m_root + "/" + folder](Steps& steps) {
      Words names;
      for (const auto& entry :
           fs::exists(path) ? fs::directory_iterator(path) : fs::directory_iterator()) {
        names.push_back(entry.path().filename());
        ++steps;
      }
      return names;
    });
  }

  bool needs_index() const override { return false; }

 private:
  bool write(const std::string& name, const Spool& bytes, bool replace) const {
    return in_time([root = m_root, name, bytes, replace](Steps& steps) {
      return write_object(root, name, bytes, replace, steps);
    });
  }

  // A call on a dead NFS mount never returns, so it gets a thread that can be left behind.
  template <class Work>
  std::invoke_result_t<Work, Steps&> in_time(Work work) const {
    const auto steps = std::make_shared<Steps>();
    std::packaged_task<std::invoke_result_t<Work, Steps&>()> task(
        [owned = std::move(work), steps] { return with_retries(owned, *steps); });
    auto result = task.get_future();
    std::thread thread(std::move(task));
    std::uint64_t seen = 0;
    for (auto moved = Clock::now();
         Clock::now() - moved < m_retry_policy.retrying && !m_retry_policy.stop.stop_requested();) {
      if (result.wait_for(k_stop_poll) == std::future_status::ready) {
        thread.join();
        return result.get();
      }
      if (const std::uint64_t taken = *steps; taken != seen) {
        seen = taken;
        moved = Clock::now();
      }
    }
    thread.detach();
    fail<RemoteFault>("it did not answer in time (see OPKILN_REMOTE_TIMEOUT)");
  }

  std::string m_root;
  RetryPolicy m_retry_policy;
};

}  // namespace

std::unique_ptr<ObjectStore> open_folder_store(const Remote& remote,
                                               const RetryPolicy& retry_policy) {
  return std::make_unique<FolderStore>(remote.root, retry_policy);
}

}  // namespace opkiln::cache
