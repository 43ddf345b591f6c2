// The wire between client and daemon. A connection carries one request, then any number of
// `progress` and `warning` messages, then `done` or `error`. A client that hangs up no longer
// waits for its build.
//
// A message is four 32-bit words (magic, version, kind, number of parts), a 32-bit length for each
// part, and the parts. Both ends are on one machine, so the byte order is its own.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace opkiln::client {

constexpr std::uint32_t k_protocol_version = 2;

// A request for code has three packed parts: its Caller, its spec and its ReplyOptions. `done` has
// one, the packed reply. requests.hpp declares them all.
enum class MessageKind : std::uint32_t {
  load = 1,  // An OpSpec, for a LoadedOp.
  kernels,   // A KernelsSpec, for LoadedKernels.
  status,    // This and the next two need no parts.
  flush,
  stop,
  extension,       // An ExtensionSpec, for a ServedFile.
  compile,         // A CompileSpec, for a CompileReply.
  uploads,         // Has a Caller alone. `done` comes once the uploads have had their time.
  find_files,      // A FilesSpec, for FoundFiles. Its build lock lasts until the hang-up.
  keep_files,      // A FilesSpec with files, for the FoundFiles that are stored now.
  files_folder,    // An empty spec, for the path of a folder on a local disk, if there is one.
  find_wheels,     // A WheelSpec with a key, for a list of ListedWheel.
  wheels_named,    // A WheelSpec with a name, for the same.
  fetch_wheel,     // A WheelSpec, for the path of a file that lasts until the hang-up, or for "".
  keep_wheel,      // A WheelSpec, for nothing.
  finish_uploads,  // Any spec, for nothing once all are done. An error if some failed.
  withdrawals,  // A kind's first word, for the ids of such records that were dropped, a line each.
  progress = 100,  // What the daemon is doing, to show if it takes long.
  warning,         // Text to show now.
  error,           // Text.
  done,
  uploading,  // Before `done`: the caller's builds are still on their way to the team store.
};

struct Message {
  MessageKind kind;
  std::vector<std::string> parts;

  // Throws Error if there is no such part.
  std::string& part(std::size_t index);
};

// False if the peer is gone. Never raises SIGPIPE.
bool send_message(int socket, MessageKind kind, const std::vector<std::string_view>& parts);

// Nothing if the peer is gone. Calls `idle` whenever a tenth of a second or a signal passes with
// no data; it may throw. Throws Error for what is not a message of this version.
std::optional<Message> receive_message(int socket, const std::function<void()>& idle);

// The peer's process id if it runs as our user.
std::optional<int> trusted_peer(int socket);

}  // namespace opkiln::client
