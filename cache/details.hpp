// What a record of each kind holds as its details:
//
//   command                          a Transcript
//   wheel                            a client::StoredWheel
//   host, scan, device, device set   client::Functions
//   header                           why it has no artifact, if it has none
//
// A record keeps them packed, since its signature covers those very bytes.
#pragma once

#include "base/error.hpp"
#include "base/packing.hpp"
#include "cache/record.hpp"

namespace opkiln::cache {

// What a compiler command said.
struct Transcript {
  static constexpr const char* k_kind = "command";

  int status = 0;
  std::string printed;
  std::string messages;
  std::string headers;  // As its depfile spells them, a line each, the source first.

  OPKILN_FIELDS(status, printed, messages, headers)
};

template <class Details>
bool has_details(const Record& record) {
  if constexpr (requires { Details::k_kind; }) {
    return record.kind == Details::k_kind;
  } else {
    return record.kind == "host" || record.kind == "scan" || record.kind.starts_with("device");
  }
}

// Throws BadData for a record of another kind. One that is being built has no kind yet.
template <class Details>
Details details_of(const Record& record) {
  if (!record.kind.empty() && !has_details<Details>(record)) {
    fail<BadData>("a record of {} is of the unexpected kind '{}'", record.op, record.kind);
  }
  return unpack<Details>(record.details);
}

}  // namespace opkiln::cache
