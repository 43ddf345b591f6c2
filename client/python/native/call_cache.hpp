// Remembers how Python has prepared a call of an op, for each signature of the arguments.
//
// Checking arguments and allocating outputs in Python takes longer than a small op itself.
// _native.pyi has the rules.
#pragma once

#include "client/python/native/object.hpp"

namespace opkiln::python {

Ref make_call_cache_type();

}  // namespace opkiln::python
