// Ownership of the daemon's socket. A daemon is alive exactly if its socket accepts, so nothing can
// go stale: whoever finds a dead socket replaces it.
#pragma once

#include <sys/types.h>

#include <string>

#include "base/descriptor.hpp"

namespace opkiln::daemon {

class Listener {
 public:
  // Does not listen if another daemon does.
  explicit Listener(std::string path);
  Listener(const Listener&) = delete;
  ~Listener() { withdraw(); }

  bool is_listening() const { return static_cast<bool>(m_socket); }
  int socket() const { return m_socket.get(); }

  // False once someone has removed the socket, as cleaners of /tmp do.
  bool is_reachable() const;

  // Clients that were about to be accepted see the end of the stream, and start a new daemon.
  void withdraw();

 private:
  std::string m_path;
  Descriptor m_socket;
  ino_t m_inode = 0;
};

}  // namespace opkiln::daemon
