#include "cache/compression.hpp"
#include "tests/cache/scene.hpp"

namespace opkiln::cache::test {

TEST_CASE("a record cut at any length, or made longer, does not decode") {
  const Record record = Build("op").record;
  const std::string bytes = encode_record(record);
  CHECK(decode_record(bytes) == record);
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    CHECK_THROWS_AS(decode_record(bytes.substr(0, size)), BadData);
  }
  CHECK_THROWS_AS(decode_record(bytes + "x"), BadData);
}

TEST_CASE("decompression is bounded") {
  const std::string frame = compress(std::string(1 << 20, 'x'));
  CHECK(decompress(frame, 1 << 20).size() == 1 << 20);
  CHECK_THROWS_WITH(decompress(frame, (1 << 20) - 1), mentions("over the limit"));
  CHECK_THROWS_AS(decompress(frame + frame, 4 << 20), BadData);
  CHECK(decompress(compress(""), 0).empty());
}

}  // namespace opkiln::cache::test
