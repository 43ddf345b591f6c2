// The named parts of a key, as a record keeps them.
#pragma once

#include "base/text.hpp"
#include "cache/digest.hpp"

namespace opkiln::cache {

using KeyParts = std::map<std::string, std::string>;

// Unambiguous whatever bytes the parts hold.
std::string encode_key_parts(const KeyParts& parts);
KeyParts decode_key_parts(std::string_view text);

// The value of a part that stands for some content.
inline std::string digest_part(const Digest& digest) { return "sha256:" + digest.hex(); }
inline bool is_digest_part(std::string_view value) { return value.starts_with("sha256:"); }

}  // namespace opkiln::cache
