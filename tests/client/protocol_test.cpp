#include <sys/socket.h>

#include <array>

#include "base/descriptor.hpp"
#include "base/error.hpp"
#include "client/protocol/requests.hpp"
#include "client/protocol/wire.hpp"
#include "tests/support/catch.hpp"

namespace opkiln::client {
namespace {

using namespace std::string_view_literals;

constexpr auto k_wire = "OPKN\2\0\0\0\1\0\0\0\2\0\0\0\2\0\0\0\0\0\0\0hi"sv;

struct SocketPair {
  Descriptor near;
  Descriptor far;

  SocketPair() {
    std::array<int, 2> ends{};
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0);
    near = Descriptor(ends[0]);
    far = Descriptor(ends[1]);
  }
};

std::optional<Message> receive_bytes(std::string_view bytes) {
  SocketPair pair;
  REQUIRE(write(pair.near.get(), bytes.data(), bytes.size()) == std::ssize(bytes));
  pair.near = {};
  return receive_message(pair.far.get(), [] {});
}

TEST_CASE("a message has these bytes") {
  const SocketPair pair;
  REQUIRE(send_message(pair.near.get(), MessageKind::load, {"hi", ""}));
  std::array<char, 64> bytes{};
  CHECK(std::string_view(bytes.data(), read(pair.far.get(), bytes.data(), bytes.size())) == k_wire);
  CHECK(receive_bytes(k_wire).value().parts == std::vector<std::string>{"hi", ""});
}

TEST_CASE("a message that is cut short anywhere is a lost peer") {
  for (size_t size = 0; size < k_wire.size(); ++size) {
    CHECK(!receive_bytes(k_wire.substr(0, size)));
  }
}

TEST_CASE("a request keeps bytes that are not text") {
  const OpSpec spec{.op = "\xff.cpp", .source = "", .defines = {{"A\xfe", "b c"}}};
  const OpSpec copy = unpack<OpSpec>(pack(spec));
  CHECK(copy.op == spec.op);
  CHECK(copy.source == spec.source);
  CHECK(copy.defines == spec.defines);
  CHECK(!unpack<OpSpec>(pack(OpSpec{})).source);
}

TEST_CASE("a part that is deep, vast or of the wrong types is refused") {
  CHECK_THROWS_WITH(unpack<Caller>(std::string(1 << 20, '\x91')), mentions("cannot decode"));
  CHECK_THROWS_WITH(unpack<Caller>("\xdd\xff\xff\xff\xff"), mentions("over the limit of 2000000"));
  CHECK_THROWS_WITH(unpack<Environment>("\xdf\xff\xff\xff\xff"),
                    mentions("over the limit of 2000000"));
  CHECK_THROWS_WITH(unpack<Caller>("\xdb\xff\xff\xff\xff"), mentions("cannot decode"));
  CHECK_THROWS_WITH(unpack<GpuTarget>("\x92\xca\x7f\x7f\xff\xff\x01"), mentions("cannot decode"));
  CHECK_THROWS_WITH(unpack<GpuTarget>(pack(GpuTarget{}) + "x"), mentions("cannot decode"));
}

TEST_CASE("the short forms that version 1 stored are read") {
  const auto numbers = unpack<std::vector<std::int64_t>>(
      "\x97\x05\xff\xe0\xcc\xc8\xd0\x80\xd1\xfe\xd4\xce\x00\x01\x00\x00"sv);
  CHECK(numbers == std::vector<std::int64_t>{5, -1, -32, 200, -128, -300, 65536});
  CHECK(unpack<double>("\xca\x3f\xc0\x00\x00"sv) == 1.5);
  CHECK(unpack<Environment>("\x81\xa1k\xd9\x02hi") == Environment{{"k", "hi"}});
}

TEST_CASE("a default argument keeps its type") {
  for (const Constant value : {Constant{}, Constant{true}, Constant{std::int64_t{1}},
                               Constant{std::uint64_t{1}}, Constant{1.0}}) {
    const Function function{.params = {{.default_value = value}, {}}};
    const auto params = unpack<Functions>(pack(Functions{function})).at(0).params;
    CHECK((params.at(0).default_value == value));
    CHECK(!params.at(1).default_value);
  }
}

}  // namespace
}  // namespace opkiln::client
