// Why a build has not begun.
#pragma once

#include <string_view>

namespace opkiln::daemon {

// What Session::progress is told, with the request's description after it.
constexpr std::string_view k_waits_for_core = "waiting for a free core to compile ";
constexpr std::string_view k_waits_for_memory = "waiting for free memory to compile ";
constexpr std::string_view k_waits_for_other_build = "waiting for another process's build of ";

// For the checkpoint of Admission::run: whether this thread's job has a core, but lacks memory or
// is behind a job that does.
bool is_short_of_memory();

}  // namespace opkiln::daemon
