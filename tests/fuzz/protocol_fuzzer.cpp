// Requests and replies: whole messages, and the MessagePack parts in them.
#include <sys/socket.h>

#include <array>

#include "base/descriptor.hpp"
#include "client/protocol/requests.hpp"
#include "client/protocol/wire.hpp"
#include "daemon/recipes/op/source_snapshot.hpp"
#include "tests/fuzz/fuzzer.hpp"

namespace opkiln::fuzz {
namespace {

using client::MessageKind;

// The sender is closed before the receiver reads, so what is sent must fit the socket's buffer.
template <class Send>
Descriptor socket_after(const Send& send) {
  std::array<int, 2> ends{};
  require(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0);
  const Descriptor sender(ends[0]);
  send(sender.get());
  return Descriptor(ends[1]);
}

std::string bytes_of_message(MessageKind kind, const std::vector<std::string>& parts) {
  const Descriptor socket = socket_after(
      [&](int sender) { require(send_message(sender, kind, {parts.begin(), parts.end()})); });
  std::string bytes(1 << 17, '\0');
  bytes.resize(recv(socket.get(), bytes.data(), bytes.size(), MSG_WAITALL));
  return bytes;
}

void decode_messages(std::string_view input) {
  const Descriptor socket = socket_after(
      [&](int sender) { require(write(sender, input.data(), input.size()) == std::ssize(input)); });
  while (const auto message = client::receive_message(socket.get(), [] { require(false); })) {
    const std::string again = bytes_of_message(message->kind, message->parts);
    require(input.starts_with(again));
    input.remove_prefix(again.size());
  }
}

Seeds message_seeds() {
  return {bytes_of_message(MessageKind::status, {}),
          bytes_of_message(MessageKind::load,
                           {pack(client::Caller{}), pack(client::OpSpec{.op = "cpu_adam"})}),
          bytes_of_message(MessageKind::progress, {"compiling"}) +
              bytes_of_message(MessageKind::done, {"op", "library", "digest", "", "", ""})};
}

template <class Part>
std::string recode(std::string_view part) {
  return pack(unpack<Part>(part));
}

// By a part's first byte. MessagePack has several spellings of a value, so each gives ours.
constexpr std::array k_recoders{recode<client::Caller>,        recode<client::OpSpec>,
                                recode<client::ExtensionSpec>, recode<client::KernelsSpec>,
                                recode<client::LoadedOp>,      recode<daemon::DeviceSources>,
                                recode<daemon::SourceSnapshot>};

void decode_part(std::string_view input) {
  if (!input.empty()) {
    const auto again = k_recoders[static_cast<unsigned char>(input[0]) % k_recoders.size()];
    const std::string ours = again(input.substr(1));
    require(must_accept([&] { return again(ours); }) == ours);
  }
}

Seeds part_seeds() {
  const std::vector<std::string> words{"-O3", "/usr/include"};
  const std::map<std::string, std::string> texts{{"a.cu", "text"}, {"N", "4"}};
  client::Function function{.name = "step", .symbol = "_Z4step", .result = DType{2, 32, 1}};
  for (const client::Constant value :
       {client::Constant{}, {true}, {std::int64_t{-300}}, {std::uint64_t{1} << 40}, {0.1}}) {
    function.params.push_back({.name = "x", .type = "float", .size = 4, .default_value = value});
  }
  Seeds seeds{
      pack(client::Caller{{{"CXX", "g++"}}, "/home", {"x86_64", {"avx"}}, 2036, words, "/usr"}),
      pack(client::OpSpec{"a.cpp", "text", texts, words, words}),
      pack(client::ExtensionSpec{.name = "ext", .sources = words, .texts = texts}),
      pack(client::KernelsSpec{"sources", {"k<1>"}, {90, 12040}}),
      pack(client::LoadedOp{"op", {"digest", "path"}, {function, {}}}),
      pack(daemon::DeviceSources{"op", true, true, false, false, words, words, "", "snapshot"}),
      pack(daemon::SourceSnapshot{"identity", texts, words}),
  };
  for (std::size_t index = 0; index < seeds.size(); ++index) {
    require(k_recoders.at(index)(seeds[index]) == seeds[index]);
    seeds[index].insert(0, 1, static_cast<char>(index));
  }
  return seeds;
}

}  // namespace

const Fuzzer k_message_fuzzer{"message", message_seeds, decode_messages};
const Fuzzer k_part_fuzzer{"part", part_seeds, decode_part};

}  // namespace opkiln::fuzz
