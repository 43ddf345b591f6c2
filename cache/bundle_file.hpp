// The bytes of a bundle: a header; for each entry a signed record and its compressed artifact, as
// strings; an empty string; and the number of entries.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/spool.hpp"
#include "cache/signed_record.hpp"

namespace opkiln::cache {

// The file appears only in finish().
class BundleWriter {
 public:
  explicit BundleWriter(const std::string& path);

  void add(const SignedRecord& record, const Spool& compressed);
  void finish();
  std::uint64_t count() const { return m_count; }

 private:
  void write(std::string_view bytes);
  void write_string(const Spool& bytes);

  PendingFile m_file;
  std::uint64_t m_size = 0;
  std::uint64_t m_count = 0;
};

struct BundleEntry {
  Record record;
  Signature signature;
  Spool compressed;
};

// Large artifacts pass through files in `spool_dir`. Throws BadData for whatever is damaged or not
// trusted.
class BundleReader {
 public:
  BundleReader(const std::string& path, Trust& trust, std::string spool_dir = {});

  std::optional<BundleEntry> next();
  std::uint64_t count() const { return m_count; }

 private:
  std::string read(std::size_t size);
  Spool read_string(std::size_t limit);

  File m_file;
  Trust& m_trust;
  std::string m_spool_dir;
  std::uint64_t m_size = 0;
  std::uint64_t m_count = 0;
};

}  // namespace opkiln::cache
