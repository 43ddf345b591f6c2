// One source of an extension, compiled.
#pragma once

#include <string>

#include "daemon/extension/job.hpp"

namespace opkiln::daemon {

struct ExtensionObject {
  cache::Entry entry;  // Its inputs go by the numbers of a CompilerInput's roots.
  std::string unrepeatable;
};

ExtensionObject obtain_object(const ExtensionJob& job, const ExtensionUnit& unit);

}  // namespace opkiln::daemon
