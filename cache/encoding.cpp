#include "cache/encoding.hpp"

#include <bit>
#include <charconv>
#include <cstring>

namespace opkiln::cache {
namespace {

static_assert(std::endian::native == std::endian::little);

// The number after `name`, or 0.
unsigned version_in(std::string_view bytes, std::string_view name) {
  unsigned version = 0;
  if (bytes.starts_with(name)) {
    std::from_chars(bytes.data() + name.size(), bytes.data() + bytes.size(), version);
  }
  return version;
}

[[noreturn]] void refuse_header(std::string_view bytes, std::string_view header) {
  const std::string_view name = header.substr(0, header.rfind(' ') + 1);
  if (version_in(bytes, name) > version_in(header, name)) {
    fail<NewerFormat>("it is an {}of version {}, and this opkiln reads version {} (upgrade opkiln)",
                      name, version_in(bytes, name), version_in(header, name));
  }
  fail<BadData>("it is not an {}", name.substr(0, name.size() - 1));
}

}  // namespace

Encoder& Encoder::number(std::uint64_t value) {
  m_bytes.append(reinterpret_cast<const char*>(&value), k_number_size);
  return *this;
}

Encoder& Encoder::digest(const Digest& value) {
  m_bytes += bytes_of(value);
  return *this;
}

Encoder& Encoder::string(std::string_view value) {
  number(value.size());
  m_bytes += value;
  return *this;
}

Decoder::Decoder(std::string_view bytes, std::string_view header) : m_rest(bytes) {
  if (!bytes.starts_with(header)) {
    refuse_header(bytes, header);
  }
  m_rest.remove_prefix(header.size());
}

std::uint64_t Decoder::number(std::uint64_t limit) {
  std::uint64_t value = 0;
  std::memcpy(&value, take(k_number_size).data(), k_number_size);
  if (value > limit) {
    fail<BadData>("it states a size of {}, over the limit of {}", value, limit);
  }
  return value;
}

Digest Decoder::digest() {
  Digest value;
  std::memcpy(value.bytes.data(), take(value.bytes.size()).data(), value.bytes.size());
  return value;
}

std::string_view Decoder::string() { return take(number()); }

void Decoder::expect_end() const {
  if (!m_rest.empty()) {
    fail<BadData>("it has bytes after its end");
  }
}

std::string_view Decoder::take(std::uint64_t size) {
  if (size > m_rest.size()) {
    fail<BadData>("it is cut short");
  }
  const std::string_view taken = m_rest.substr(0, size);
  m_rest.remove_prefix(size);
  return taken;
}

}  // namespace opkiln::cache
