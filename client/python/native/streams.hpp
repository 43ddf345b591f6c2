// The streams on which Python's GPU libraries queue their work. The legacy stream is null.
#pragma once

#include <optional>

#include "client/python/native/object.hpp"

namespace opkiln::python {

// What an array says of its library's stream. CuPy's say it, and JAX's do not.
std::optional<void*> stream_of_array(PyObject* array);

// For a launch with no array: torch's current stream on the thread's GPU, or else CuPy's. It
// imports neither.
void* current_library_stream();

}  // namespace opkiln::python
