// A compile of a package's build that is put off until the link, where all files are known.
//
// Its object is a symbolic link into a folder that `opkiln install` watches:
//
//   watched/ID.o  What the link leads to. If any program opens it, the build is run again.
//   records/ID.o  The Placeholder.
//   claimed/ID.o  Is there once a link has taken it over,
//   failed/ID.o   and if its compile then failed, or its sources had changed. It holds the error.
//   at-once       Sources for which an earlier run has shown that they cannot wait, a line each.
#pragma once

#include "daemon/build/session.hpp"
#include "daemon/inputs/inputs.hpp"
#include "daemon/recipes/command/line.hpp"

namespace opkiln::daemon {

struct Placeholder {
  std::string path;  // In watched/.
  client::Caller caller;
  Words command;        // As the build gave it.
  Words fixed_command;  // With opkiln's fixes, and all that nvcc's variables and files add.
  Environment fixed_environment;  // For that command.
  std::string source;             // Absolute.
  bool is_cuda = false;
  Roots roots;
  std::string inputs;  // The source, and those of the package's headers that it could include.
  std::int64_t made_ns = 0;

  OPKILN_FIELDS(path, caller, command, fixed_command, fixed_environment, source, is_cuda, roots,
                inputs, made_ns)

  Session session_from(const Session& link) const;

  // Throws Error unless a compile that read these files now saw what it would have seen then.
  void require_unchanged(const Words& files_read) const;

  // `state` is "claimed" or "failed".
  void mark(const char* state, std::string_view why = "") const;
};

// Empty if this build has no placeholders.
std::string placeholder_folder(const client::Caller& caller);

// Whether this compile takes long enough to be put off, and is likely to end in a link.
bool may_be_put_off(const CommandLine& line, const client::Caller& caller);

// Writes the placeholder, and returns the rest of the compiler's work. `asked` has the caller,
// the commands and the environment.
client::CompileReply put_off(Placeholder asked, const CommandLine& line);

// If that word of a command names one.
std::optional<Placeholder> placeholder_named(const std::string& word, const client::Caller& caller);

}  // namespace opkiln::daemon
