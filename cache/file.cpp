#include "cache/file.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <system_error>

#include "cache/digest.hpp"

namespace opkiln::cache {

void throw_errno(const std::string& what) {
  throw std::system_error(errno, std::generic_category(), what);
}

std::string unique_token() {
  Digest random;
  if (getentropy(random.bytes.data(), random.bytes.size()) != 0) {
    throw_errno("getentropy");
  }
  return random.hex().substr(0, 32);
}

File::File(std::string path, int flags, mode_t mode)
    : m_path(std::move(path)), m_descriptor(open(m_path.c_str(), flags | O_CLOEXEC, mode)) {
  if (m_descriptor < 0) {
    throw_errno(m_path);
  }
}

File::~File() { close(m_descriptor); }

std::uint64_t File::size() const {
  struct stat status{};
  if (fstat(m_descriptor, &status) != 0) {
    throw_errno(m_path);
  }
  return status.st_size;
}

std::string File::read(std::size_t count) {
  std::string bytes(count, '\0');
  std::size_t done = 0;
  while (done < count) {
    const ssize_t got = TEMP_FAILURE_RETRY(::read(m_descriptor, &bytes[done], count - done));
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

void File::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = TEMP_FAILURE_RETRY(::write(m_descriptor, bytes.data(), bytes.size()));
    if (written < 0) {
      throw_errno(m_path);
    }
    bytes.remove_prefix(written);
  }
}

void File::sync() {
  if (fsync(m_descriptor) != 0) {
    throw_errno(m_path);
  }
}

bool File::try_lock(std::uint64_t offset) {
  struct flock range{.l_type = F_WRLCK, .l_start = static_cast<off_t>(offset), .l_len = 1};
  if (fcntl(m_descriptor, F_OFD_SETLK, &range) == 0) {
    return true;
  }
  if (errno != EAGAIN && errno != EACCES) {
    throw_errno(m_path);
  }
  return false;
}

PendingFile::PendingFile(std::string path, mode_t mode)
    : m_path(std::move(path)),
      m_temporary(m_path + "." + unique_token() + ".tmp"),
      m_file(m_temporary, O_WRONLY | O_CREAT | O_EXCL, mode) {}

PendingFile::~PendingFile() { unlink(m_temporary.c_str()); }

void PendingFile::set_mode(mode_t mode) { chmod(m_temporary.c_str(), mode); }

void PendingFile::replace() {
  m_file.sync();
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

}  // namespace opkiln::cache
