// Has another machine run a compile. daemon/executors/ has one file for each scheduler.
#pragma once

#include "client/protocol/caller.hpp"

namespace opkiln::daemon {

struct Session;

// What one remote compile asks of a node.
struct Resources {
  std::uint64_t bytes;
  int cores;
};

// The work is to be done on this machine after all. Not an Error, so that nothing reports it.
struct RunLocally : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Executor {
 public:
  virtual ~Executor() = default;

  // As messages spell it.
  virtual std::string name() const = 0;
  virtual int max_jobs() const = 0;
  // Why this caller cannot use it, with the remedy; else empty.
  virtual std::string problem(const client::Caller& caller) const = 0;

  // Has a node answer `request`, and returns the result or throws RunLocally. A node that is unfit
  // for one request with that `toolchain` is spared the others.
  virtual std::string run(const Session& session, const Resources& resources,
                          const std::string& toolchain, const std::string& request) const = 0;

  // The main function of `opkiln _executor NAME ARGUMENTS...`, for the processes that it starts.
  virtual int run_helper(const Words& arguments) const = 0;

  // "2/8" if the scheduler has started this process as one of several alike; else empty.
  virtual std::string rank(const Environment& environment) const = 0;
};

// The one that OPKILN_EXECUTOR names, or null for "local". Throws Error for an unknown name.
const Executor* find_executor(const std::string& setting);

}  // namespace opkiln::daemon
