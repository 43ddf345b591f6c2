#include "daemon/server/listener.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <cstring>

#include "base/error.hpp"
#include "base/text.hpp"
#include "client/protocol/connection.hpp"

namespace opkiln::daemon {
namespace {

// Makes looking at the socket and changing it one step. The kernel drops it if we die.
class FolderLock {
 public:
  explicit FolderLock(const std::string& socket)
      : m_folder(open(parent_of(socket).c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)) {
    TEMP_FAILURE_RETRY(flock(m_folder.get(), LOCK_EX));
  }
  FolderLock(const FolderLock&) = delete;
  ~FolderLock() { flock(m_folder.get(), LOCK_UN); }

 private:
  Descriptor m_folder;
};

ino_t inode_at(const std::string& path) {
  struct stat info{};
  return lstat(path.c_str(), &info) == 0 ? info.st_ino : 0;
}

}  // namespace

Listener::Listener(std::string path) : m_path(std::move(path)) {
  const FolderLock lock(m_path);
  if (client::connect_to(m_path)) {
    return;
  }
  unlink(m_path.c_str());
  m_socket = Descriptor(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  const sockaddr_un address = client::socket_address(m_path);
  if (bind(socket(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      listen(socket(), SOMAXCONN) != 0) {
    fail("cannot listen on {}: {}. Make room in that folder.", m_path, std::strerror(errno));
  }
  m_inode = inode_at(m_path);
}

bool Listener::is_reachable() const { return is_listening() && inode_at(m_path) == m_inode; }

void Listener::withdraw() {
  if (is_listening()) {
    const FolderLock lock(m_path);
    if (is_reachable()) {
      unlink(m_path.c_str());
    }
    m_socket = {};
  }
}

}  // namespace opkiln::daemon
