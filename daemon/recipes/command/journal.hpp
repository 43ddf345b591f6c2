// What `opkiln install` is told of a build's compiles: a line of JSON for each event.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "base/descriptor.hpp"
#include "client/protocol/caller.hpp"
#include "client/protocol/launchers.hpp"

namespace opkiln::daemon {

// Empty if nobody follows this build.
inline std::string journal_of(const client::Caller& caller) {
  return variable(caller.environment, client::k_journal_variable).value_or("");
}

// The install may have ended meanwhile.
inline void write_event(const std::string& journal, const nlohmann::json& event) {
  if (const Descriptor file(open(journal.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC)); file) {
    const std::string line =
        event.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
    std::ignore = write(file.get(), line.data(), line.size());
  }
}

}  // namespace opkiln::daemon
