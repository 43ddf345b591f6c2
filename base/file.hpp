// Open files, whole files, and files that appear at once.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <cstdint>

#include "base/descriptor.hpp"
#include "base/text.hpp"

namespace opkiln::inline base {

using Sink = std::function<void(std::string_view)>;

// An open file. Failures throw std::system_error, naming the path.
class File {
 public:
  File(std::string path, int flags, mode_t mode = 0600);

  int descriptor() const { return m_descriptor.get(); }
  std::uint64_t size() const;
  // Shorter than `count` only at the end of the file.
  std::string read(std::size_t count);
  void pour_into(const Sink& sink, std::size_t piece_size = 1 << 20);
  void write(std::string_view bytes);
  void sync();

  // Locks one byte against every other File, until this one is closed. Every wait has an end,
  // because the holder may be a stopped process.
  bool try_lock(std::uint64_t offset, std::chrono::seconds timeout = {});

 private:
  std::string m_path;
  Descriptor m_descriptor;
};

// A file that appears under its name whole or not at all, also to other NFS clients.
class PendingFile {
 public:
  PendingFile(std::string path, mode_t mode);
  ~PendingFile();

  void write(std::string_view bytes) { m_file.write(bytes); }
  void sync() { m_file.sync(); }
  // Regardless of the umask, where the file system has permissions.
  void set_mode(mode_t mode);
  // Without `sync`, a power cut can leave it damaged.
  void replace(bool sync = true);
  // False if the name is taken.
  bool create();

 private:
  std::string m_path;
  std::string m_temporary;
  File m_file;
};

struct SizeLimit {
  std::uint64_t bytes;
  const char* advice;  // What it is a limit for, and the remedy.

  // Throws Error.
  void check(std::string_view name, std::uint64_t size) const;
};

// These throw Error, naming the path. write_file is for builds, and creates missing folders.
std::string read_file(const std::string& path, const SizeLimit& limit);
void write_file(const std::string& path, std::string_view bytes);

// At most `size` bytes from the start; empty if it cannot be read.
std::string head_of_file(const std::string& path, std::size_t size);

// Of the entries of a folder, as far as it can be read.
Words paths_in(const std::string& folder);

// With all links resolved; empty if there is no such file.
std::string real_path(const std::string& path);

[[noreturn]] void throw_errno(const std::string& what);

// Hexadecimal digits that no other process or machine will draw.
std::string unique_token();

bool is_present(const std::string& path);

}  // namespace opkiln::inline base
