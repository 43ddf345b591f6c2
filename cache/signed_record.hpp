#pragma once

#include <string>

#include "cache/encoding.hpp"
#include "cache/record.hpp"
#include "cache/signing.hpp"

namespace opkiln::cache {

class Trust;

// A record on its way between machines.
struct SignedRecord {
  Signature signature;
  std::string body;

  static SignedRecord sign(const Record& record, const SigningKey& key);

  void encode(Encoder& encoder) const;
  static SignedRecord decode(Decoder& decoder);

  // Throws BadData unless a trusted key signed it. Nothing is decoded before that is known.
  Record open(Trust& trust) const;
};

}  // namespace opkiln::cache
