#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <string>
#include <utility>

namespace opkiln::client {

enum class ErrorKind {
  failure,      // A load, compile or launch failed.
  type,         // An argument of the wrong kind or dtype.
  value,        // An argument with a wrong value, size, layout or device.
  interrupted,  // The caller asked to stop waiting.
};

// The message is shown to users as it is, so it names the cause and the remedy.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), m_kind(kind) {}

  ErrorKind kind() const { return m_kind; }

 private:
  ErrorKind m_kind;
};

template <class... Values>
[[noreturn]] void fail(fmt::format_string<Values...> format, Values&&... values) {
  throw Error(ErrorKind::failure, fmt::format(format, std::forward<Values>(values)...));
}

}  // namespace opkiln::client
