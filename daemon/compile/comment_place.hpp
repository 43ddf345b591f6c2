// Records are published and sources are not. So a record holds only the place of a function's
// comment, and each load reads the comment from the caller's own files.
#pragma once

#include <fmt/core.h>

#include <cstdio>
#include <optional>
#include <string>

namespace opkiln::daemon {

struct CommentPlace {
  size_t offset = 0;
  size_t size = 0;
  unsigned checksum = 0;  // Tells which file it is in.

  static CommentPlace of(size_t offset, std::string_view comment) {
    unsigned checksum = 0;
    for (const unsigned char byte : comment) {
      checksum = 31 * checksum + byte;
    }
    return {offset, comment.size(), checksum};
  }

  // As Function::doc, where the first release has the text itself.
  std::string encoded() const { return fmt::format("\x01{} {} {}", offset, size, checksum); }
  static std::optional<CommentPlace> decoded(const std::string& doc) {
    CommentPlace place;
    // NOLINTNEXTLINE(cert-err34-c)
    const int count =
        std::sscanf(doc.c_str(), "\x01%zu %zu %u", &place.offset, &place.size, &place.checksum);
    return count == 3 ? std::optional(place) : std::nullopt;
  }

  // Empty unless it is in this file.
  std::string_view in(std::string_view file) const {
    const std::string_view comment = file.substr(std::min(offset, file.size()), size);
    return of(offset, comment).checksum == checksum ? comment : "";
  }
};

}  // namespace opkiln::daemon
