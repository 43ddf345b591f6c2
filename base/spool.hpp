// Bytes that arrive in pieces, and may be too many to keep in memory.
#pragma once

#include <memory>

#include "base/file.hpp"

namespace opkiln::inline base {

// Once it is large, it moves them to a file that has no name. They stay in memory if it has no
// folder, or no room there. Copies share that file, so only one of them may grow.
class Spool {
 public:
  Spool() = default;
  Spool(std::string bytes) : m_tail(std::move(bytes)) {}  // NOLINT(google-explicit-constructor)
  static Spool spilling_into(std::string folder);

  void append(std::string_view bytes);
  void clear();

  std::uint64_t size() const { return m_spilled + m_tail.size(); }
  // At most `count` bytes, and none only at the end.
  std::string piece_at(std::uint64_t offset, std::size_t count) const;
  void pour_into(const Sink& sink) const;
  std::string text() const;

 private:
  void spill();

  std::string m_folder;
  std::shared_ptr<File> m_file;
  std::uint64_t m_spilled = 0;
  std::string m_tail;
};

}  // namespace opkiln::inline base
