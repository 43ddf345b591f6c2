#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>
#include <string_view>

namespace opkiln::cache {

// An open file. Failures throw std::system_error, naming the path.
class File {
 public:
  File(std::string path, int flags, mode_t mode = 0600);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  std::uint64_t size() const;
  // Shorter than `count` only at the end of the file.
  std::string read(std::size_t count);
  void write(std::string_view bytes);
  void sync();

  // Locks one byte against every other File, until this one is closed.
  bool try_lock(std::uint64_t offset);

 private:
  std::string m_path;
  int m_descriptor;
};

// A file that appears under its name whole or not at all, also to other NFS clients.
class PendingFile {
 public:
  PendingFile(std::string path, mode_t mode);
  ~PendingFile();

  void write(std::string_view bytes) { m_file.write(bytes); }
  // Regardless of the umask, where the file system has permissions.
  void set_mode(mode_t mode);
  void replace();
  // False if the name is taken.
  bool create();

 private:
  std::string m_path;
  std::string m_temporary;
  File m_file;
};

[[noreturn]] void throw_errno(const std::string& what);

// Hexadecimal digits that no other process or machine will draw.
std::string unique_token();

}  // namespace opkiln::cache
