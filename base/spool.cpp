#include "base/spool.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <system_error>

namespace opkiln::inline base {
namespace {

constexpr std::size_t k_most_spooled_in_memory = 2 << 20;

}  // namespace

Spool Spool::spilling_into(std::string folder) {
  Spool spool;
  spool.m_folder = std::move(folder);
  return spool;
}

void Spool::append(std::string_view bytes) {
  m_tail += bytes;
  if (m_tail.size() >= k_most_spooled_in_memory && !m_folder.empty()) {
    spill();
  }
}

void Spool::spill() try {
  if (!m_file) {
    const std::string path = m_folder + "/" + unique_token() + ".tmp";
    m_file = std::make_shared<File>(path, O_RDWR | O_CREAT | O_EXCL);
    unlink(path.c_str());
  }
  m_file->write(m_tail);
  m_spilled += m_tail.size();
  m_tail.clear();
} catch (const std::system_error&) {
  m_folder.clear();
}

void Spool::clear() { *this = spilling_into(m_folder); }

std::string Spool::piece_at(std::uint64_t offset, std::size_t count) const {
  if (offset >= m_spilled) {
    return m_tail.substr(offset - m_spilled, count);
  }
  std::string piece(std::min<std::uint64_t>(count, m_spilled - offset), '\0');
  const ssize_t got =
      pread(m_file->descriptor(), piece.data(), piece.size(), static_cast<off_t>(offset));
  if (got <= 0) {
    throw_errno("a temporary file");
  }
  piece.resize(got);
  return piece;
}

void Spool::pour_into(const Sink& sink) const {
  for (std::uint64_t offset = 0; offset < m_spilled;) {
    const std::string piece = piece_at(offset, k_most_spooled_in_memory);
    offset += piece.size();
    sink(piece);
  }
  sink(m_tail);
}

std::string Spool::text() const {
  std::string whole;
  pour_into([&](std::string_view piece) { whole += piece; });
  return whole;
}

}  // namespace opkiln::inline base
