// The names of kernel instantiations.
#pragma once

#include "base/text.hpp"

namespace opkiln::daemon {

// "f<{a,b},1>" gives "f<a,1>" and "f<b,1>". Normalised, and each only once.
Words expand_variants(const Words& patterns);

}  // namespace opkiln::daemon
