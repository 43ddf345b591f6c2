// torch's headers, precompiled once for every extension that has the same flags.
//
// They come to hundreds of megabytes that the compiler maps, so they are files in the store's
// folder `pch`. Their records say which file, and what was read for it.
#pragma once

#include "daemon/build/builder.hpp"
#include "daemon/compile/unit.hpp"

namespace opkiln::daemon {

// What torch's headers take in g++ or nvcc.
constexpr std::uint64_t k_torch_compile_bytes = std::uint64_t{2} << 30;

// As run_unit, for an extension's C++ source, but after a precompiled header if there is one that
// cannot change what the source means. If there is none and one would pay, it is begun in the
// background. `key` has what the header depends on beside the unit's flags and folders.
Built run_after_torch_header(Builder& builder, const Session& session, const CompileUnit& unit,
                             const RequestKey& key);

}  // namespace opkiln::daemon
