#pragma once

#include <fmt/core.h>

#include <functional>
#include <stdexcept>
#include <string>
#include <utility>

namespace opkiln::cache {

// Takes a line for a log or for the user.
using Report = std::function<void(const std::string&)>;

// The message is shown to users as it is, and holds no secret.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Bytes that are not what their format, digest or signature says.
class BadData : public Error {
 public:
  using Error::Error;
};

// Bytes of a later version of their format. They are sound, so they must not be mended.
class NewerFormat : public BadData {
 public:
  using BadData::BadData;
};

template <class Kind = Error, class... Values>
[[noreturn]] void fail(fmt::format_string<Values...> format, Values&&... values) {
  throw Kind(fmt::format(format, std::forward<Values>(values)...));
}

}  // namespace opkiln::cache
