#pragma once

#include <fmt/core.h>

#include <cerrno>
#include <cstring>
#include <functional>
#include <stdexcept>
#include <string>
#include <utility>

namespace opkiln::inline base {

// Takes a line for a log or for the user.
using Report = std::function<void(const std::string&)>;

enum class ErrorKind {
  failure,      // A load, compile or launch failed.
  type,         // An argument of the wrong kind or dtype.
  value,        // An argument with a wrong value, size, layout or device.
  interrupted,  // The caller asked to stop waiting.
};

// The message is shown to users as it is, so it names the cause and the remedy, and no secret.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), m_kind(kind) {}
  explicit Error(const std::string& message) : Error(ErrorKind::failure, message) {}

  ErrorKind kind() const { return m_kind; }

 private:
  ErrorKind m_kind;
};

// Bytes that are not what their format, digest or signature says.
struct BadData : Error {
  using Error::Error;
};

template <class Kind = Error, class... Values>
[[noreturn]] void fail(fmt::format_string<Values...> format, Values&&... values) {
  throw Kind(fmt::format(format, std::forward<Values>(values)...));
}

// A daemon keeps the hard limits of the job that started it.
constexpr const char* k_raise_limits =
    "Raise the limits on processes and memory (`ulimit -a`, or the container's), and run `opkiln "
    "daemon stop`.";

// For a process or a thread.
[[noreturn]] inline void fail_to_start(std::string_view what, int error) {
  fail("cannot start {}: {}. {}", what, std::strerror(error),
       error == EAGAIN || error == ENOMEM
           ? k_raise_limits
           : "Install it again, on a file system that allows programs to run.");
}

}  // namespace opkiln::inline base
