// What to say when a process or a thread cannot start.
#pragma once

#include <cerrno>
#include <cstring>
#include <string_view>

#include "client/error.hpp"

namespace opkiln::client {

// A daemon keeps the hard limits of the job that started it.
constexpr const char* k_raise_limits =
    "Raise the limits on processes and memory (`ulimit -a`, or the container's), and run `opkiln "
    "daemon stop`.";

[[noreturn]] inline void fail_to_start(std::string_view what, int error) {
  fail("cannot start {}: {}. {}", what, std::strerror(error),
       error == EAGAIN || error == ENOMEM
           ? k_raise_limits
           : "Install it again, on a file system that allows programs to run.");
}

}  // namespace opkiln::client
