#include "client/protocol/wire.hpp"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <numeric>

#include "base/error.hpp"
#include "client/protocol/limits.hpp"

namespace opkiln::client {
namespace {

constexpr std::uint32_t k_magic = 0x4e4b504f;  // "OPKN"
constexpr std::uint32_t k_max_parts = 64;
constexpr size_t k_chunk_bytes = size_t{1} << 20;

struct FrameHeader {
  std::uint32_t magic;
  std::uint32_t version;
  MessageKind kind;
  std::uint32_t parts;
};

void check_message_size(size_t bytes) {
  if (bytes > k_max_message_bytes) {
    fail("a message of {} bytes is over the limit of {} MiB. Split the op into smaller ones.",
         bytes, k_max_message_bytes >> 20);
  }
}

bool send_all(int socket, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t sent = send(socket, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) {
      return false;
    }
    bytes.remove_prefix(std::max<ssize_t>(sent, 0));
  }
  return true;
}

bool receive_all(int socket, void* into, size_t size, const std::function<void()>& idle) {
  for (size_t have = 0; have < size;) {
    const ssize_t got = recv(socket, static_cast<char*>(into) + have, size - have, MSG_DONTWAIT);
    if (got > 0) {
      have += got;
    } else if (got == 0 || (errno != EAGAIN && errno != EINTR)) {
      return false;
    } else if (pollfd wanted{socket, POLLIN, 0}; poll(&wanted, 1, 100) <= 0) {
      idle();
    }
  }
  return true;
}

}  // namespace

std::string& Message::part(std::size_t index) {
  if (index >= parts.size()) {
    fail("a message between opkiln's client and daemon lacks a part. Reinstall opkiln.");
  }
  return parts[index];
}

bool send_message(int socket, MessageKind kind, const std::vector<std::string_view>& parts) {
  const FrameHeader header{k_magic, k_protocol_version, kind,
                           static_cast<std::uint32_t>(parts.size())};
  std::string pending(reinterpret_cast<const char*>(&header), sizeof header);
  size_t total = 0;
  for (const std::string_view part : parts) {
    check_message_size(total += part.size());
    const auto length = static_cast<std::uint32_t>(part.size());
    pending.append(reinterpret_cast<const char*>(&length), sizeof length);
  }
  // Small messages go in one write, which wakes the peer once.
  if (total <= k_chunk_bytes) {
    std::ranges::for_each(parts, [&](std::string_view part) { pending += part; });
    return send_all(socket, pending);
  }
  return send_all(socket, pending) &&
         std::ranges::all_of(parts, [&](std::string_view part) { return send_all(socket, part); });
}

std::optional<Message> receive_message(int socket, const std::function<void()>& idle) {
  FrameHeader header{};
  if (!receive_all(socket, &header, sizeof header, idle)) {
    return std::nullopt;
  }
  if (header.magic != k_magic || header.parts > k_max_parts) {
    fail("something other than opkiln is on the other end of its socket. End that program.");
  }
  if (header.version != k_protocol_version) {
    fail(
        "the other end of opkiln's socket speaks protocol {}, and this end {}. Client and daemon "
        "come from different releases: reinstall opkiln, and restart this program.",
        header.version, k_protocol_version);
  }
  std::vector<std::uint32_t> lengths(header.parts);
  if (!receive_all(socket, lengths.data(), lengths.size() * sizeof(std::uint32_t), idle)) {
    return std::nullopt;
  }
  check_message_size(std::accumulate(lengths.begin(), lengths.end(), size_t{0}));
  Message message{header.kind, {}};
  for (const size_t length : lengths) {
    // Memory grows with the bytes that arrive, not with those announced.
    for (std::string& part = message.parts.emplace_back(); part.size() < length;) {
      const size_t have = part.size();
      part.resize(std::min(length, have + std::max(have, k_chunk_bytes)));
      if (!receive_all(socket, &part[have], part.size() - have, idle)) {
        return std::nullopt;
      }
    }
  }
  return message;
}

std::optional<int> trusted_peer(int socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0 || peer.uid != geteuid()) {
    return std::nullopt;
  }
  return peer.pid;
}

}  // namespace opkiln::client
