// One artifact that a request needs: how to recognise a record of it, and how to build it.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "cache/record.hpp"
#include "daemon/build/key.hpp"

namespace opkiln::daemon {

// Whether a record with the right key serves.
struct Verdict {
  std::optional<int> rank;
  std::string objection;
  int distance = 0;  // Among records that do not serve, the lowest explains the miss.

  static Verdict other_headers(std::string why) { return {std::nullopt, std::move(why), 1}; }
  static Verdict serves_unless(std::optional<std::string> header_change, int rank = 0) {
    return header_change ? other_headers(std::move(*header_change)) : Verdict{rank};
  }
  static Verdict other_toolchain(std::string why) { return {std::nullopt, std::move(why), 2}; }
  static Verdict other_target(std::string why) { return {std::nullopt, std::move(why), 3}; }
};

struct Built {
  // The builder fills in the key, the names that Need has, the artifact's digest and the time.
  cache::Record record;
  std::string artifact;
  std::string unrepeatable;  // Why it must not be stored, such as __TIME__; else empty.
};

struct Need {
  Key key;
  std::string op;
  std::string kind;
  std::string variant;
  std::string target;

  // What else, beside the caller's environment, can make a build of this key fail: its folders.
  std::string circumstances;
  std::uint64_t expected_memory = std::uint64_t{300} << 20;

  std::function<Verdict(const cache::Record&)> judge;
  // Holds a compile slot, so it must not wait for another Need.
  std::function<Built()> build;
  // Makes the key again after the build, if it covers files that flags name.
  std::function<Key()> remake_key;

  std::string description() const {
    return op + (variant.empty() ? "" : " " + variant) + (target.empty() ? "" : " for " + target);
  }
};

}  // namespace opkiln::daemon
