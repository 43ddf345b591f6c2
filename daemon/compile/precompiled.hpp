// torch's headers, precompiled by the embedded Clang for every package and extension.
//
// The header is made from torch's, Python's and the system's folders alone, under names that are
// the same everywhere, and with none of the user's text. So it is stored and published like any
// artifact.
#pragma once

#include "daemon/build/builder.hpp"
#include "daemon/compile/bindings_job.hpp"
#include "daemon/compile/tools.hpp"

namespace opkiln::daemon {

// What torch's headers take in a compiler.
constexpr std::uint64_t k_torch_compile_bytes = std::uint64_t{2} << 30;

// The header's unit for one of g++, whose predefined macros are given. Nothing if the unit's
// folders do not hold torch, pybind11 and Python.
std::optional<CompileUnit> header_unit_for(const CompileUnit& unit, const Words& gcc_macros);

// Whether a -D or -U is one of the few that the header is made with.
bool shapes_header(const std::string& define);

// Finds the header, or makes it if that is asked for and allowed. Throws Error, with the reason, if
// there is none that serves `unit`. The entry has a file.
cache::Entry obtain_header(Builder& builder, const Session& session, const CompileUnit& header,
                           const CompileUnit& unit, bool may_make);

// A job with the header's folders and flags, but with no folder on its search path yet.
BindingsJob job_with_header(const CompileUnit& header);

// The header's own copy of a folder on the unit's search path, as a mount point; else empty.
std::string mounted_as(const Root& root, const CompileUnit& header);

// Throws Error if the worker fails.
BindingsResult run_bindings_job(const ToolRun& run, BindingsJob job);

}  // namespace opkiln::daemon
