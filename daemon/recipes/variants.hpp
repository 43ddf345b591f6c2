// The names of kernel instantiations.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace opkiln::daemon {

// One spelling for any spacing. Throws Error for what is not a name, since it becomes source.
std::string normalise_instantiation(std::string_view name);

// "f<{a,b},1>" gives "f<a,1>" and "f<b,1>". Normalised, and each only once.
Words expand_variants(const Words& patterns);

}  // namespace opkiln::daemon
