#include "cache/signed_record.hpp"

#include "cache/limits.hpp"
#include "cache/trust.hpp"

namespace opkiln::cache {

SignedRecord SignedRecord::sign(const Record& record, const SigningKey& key) {
  std::string body = encode_record(record);
  return {key.sign(Digest::of(body)), std::move(body)};
}

void SignedRecord::encode(Encoder& encoder) const {
  encoder.string(signature.signer).string(signature.value).string(body);
}

SignedRecord SignedRecord::decode(Decoder& decoder) {
  SignedRecord decoded;
  decoded.signature.signer = decoder.string();
  decoded.signature.value = decoder.string();
  decoded.body = decoder.string();
  if (decoded.body.size() > k_max_record_size) {
    fail<BadData>("a record is over the limit of {} bytes", k_max_record_size);
  }
  return decoded;
}

Record SignedRecord::open(Trust& trust) const {
  if (signature.signer.empty()) {
    fail<BadData>("a record is not signed");
  }
  if (!trust.has(signature.signer)) {
    fail<BadData>("a record is signed by key {}, which is not in OPKILN_TRUSTED_KEYS",
                  key_id(signature.signer));
  }
  if (!signature.covers(Digest::of(body))) {
    fail<BadData>("a record does not match its signature");
  }
  return decode_record(body);
}

}  // namespace opkiln::cache
