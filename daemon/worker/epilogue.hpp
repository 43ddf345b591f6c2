// The code that is appended to a source for its real compile. That compiler may see other macros
// and headers than the scan did, so this code fails to compile unless the signatures are the same.
#pragma once

#include <string>
#include <vector>

#include "daemon/worker/scanned.hpp"

namespace opkiln::daemon {

// A Thunk for each function.
std::string host_epilogue(const std::vector<Scanned>& functions);

std::string device_epilogue(const std::vector<Scanned>& kernels);

}  // namespace opkiln::daemon
