#include "base/file.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <system_error>
#include <thread>

#include "base/error.hpp"

namespace opkiln::inline base {

void throw_errno(const std::string& what) {
  throw std::system_error(errno, std::generic_category(), what);
}

std::string unique_token() {
  std::array<std::uint64_t, 2> random{};
  if (getentropy(random.data(), sizeof random) != 0) {
    throw_errno("getentropy");
  }
  return fmt::format("{:016x}{:016x}", random[0], random[1]);
}

File::File(std::string path, int flags, mode_t mode)
    : m_path(std::move(path)), m_descriptor(open(m_path.c_str(), flags | O_CLOEXEC, mode)) {
  if (!m_descriptor) {
    throw_errno(m_path);
  }
}

std::uint64_t File::size() const {
  struct stat status{};
  if (fstat(descriptor(), &status) != 0) {
    throw_errno(m_path);
  }
  return status.st_size;
}

std::string File::read(std::size_t count) {
  std::string bytes(count, '\0');
  std::size_t done = 0;
  while (done < count) {
    const ssize_t got = TEMP_FAILURE_RETRY(::read(descriptor(), &bytes[done], count - done));
    if (got < 0) {
      throw_errno(m_path);
    }
    if (got == 0) {
      break;
    }
    done += got;
  }
  bytes.resize(done);
  return bytes;
}

void File::pour_into(const Sink& sink, std::size_t piece_size) {
  for (std::string piece; !(piece = read(piece_size)).empty();) {
    sink(piece);
  }
}

void File::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = TEMP_FAILURE_RETRY(::write(descriptor(), bytes.data(), bytes.size()));
    if (written < 0) {
      throw_errno(m_path);
    }
    bytes.remove_prefix(written);
  }
}

void File::sync() {
  if (fsync(descriptor()) != 0) {
    throw_errno(m_path);
  }
}

bool File::try_lock(std::uint64_t offset, std::chrono::seconds timeout) {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  struct flock range{.l_type = F_WRLCK, .l_start = static_cast<off_t>(offset), .l_len = 1};
  while (fcntl(descriptor(), F_OFD_SETLK, &range) != 0) {
    if (errno != EAGAIN && errno != EACCES) {
      throw_errno(m_path);
    }
    if (std::chrono::steady_clock::now() >= deadline) {
      return false;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

PendingFile::PendingFile(std::string path, mode_t mode)
    : m_path(std::move(path)),
      m_temporary(m_path + "." + unique_token() + ".tmp"),
      m_file(m_temporary, O_WRONLY | O_CREAT | O_EXCL, mode) {}

PendingFile::~PendingFile() { unlink(m_temporary.c_str()); }

void PendingFile::set_mode(mode_t mode) { chmod(m_temporary.c_str(), mode); }

void PendingFile::replace(bool sync) {
  if (sync) {
    m_file.sync();
  }
  if (std::rename(m_temporary.c_str(), m_path.c_str()) != 0) {
    throw_errno(m_path);
  }
}

bool PendingFile::create() {
  m_file.sync();
  if (link(m_temporary.c_str(), m_path.c_str()) == 0) {
    return true;
  }
  if (errno != EEXIST) {
    throw_errno(m_path);
  }
  return false;
}

void SizeLimit::check(std::string_view name, std::uint64_t size) const {
  if (size > bytes) {
    fail("{} is over the limit of {} MiB for {}", name, bytes >> 20, advice);
  }
}

// The size is checked before reading, and again meanwhile, since a device or a pipe states none.
std::string read_file(const std::string& path, const SizeLimit& limit) try {
  File file(path, O_RDONLY);
  limit.check(path, file.size());
  std::string bytes = file.read(file.size());
  for (std::string more; !(more = file.read(4096)).empty(); bytes += more) {
    limit.check(path, bytes.size() + more.size());
  }
  return bytes;
} catch (const std::system_error& error) {
  fail("cannot read {}", error.what());
}

void write_file(const std::string& path, std::string_view bytes) try {
  std::filesystem::create_directories(std::filesystem::path(path).parent_path());
  File(path, O_WRONLY | O_CREAT | O_TRUNC).write(bytes);
} catch (const std::system_error& error) {
  fail("cannot write {}. Set TMPDIR to a folder with room.", error.what());
}

std::string head_of_file(const std::string& path, std::size_t size) try {
  return File(path, O_RDONLY).read(size);
} catch (const std::system_error&) {
  return "";
}

Words paths_in(const std::string& folder) {
  Words paths;
  std::error_code unreadable;
  for (std::filesystem::directory_iterator entry(folder, unreadable), end; entry != end;
       entry.increment(unreadable)) {
    paths.push_back(entry->path());
  }
  return paths;
}

bool is_present(const std::string& path) { return access(path.c_str(), F_OK) == 0; }

std::string real_path(const std::string& path) {
  std::error_code absent;
  return std::filesystem::canonical(path, absent);
}

}  // namespace opkiln::inline base
