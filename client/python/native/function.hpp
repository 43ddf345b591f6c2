// The Python types of an op's functions and of a kernel with its grid and block.
#pragma once

#include "client/python/native/object.hpp"
#include "client/runtime/op.hpp"

namespace opkiln::python {

// A capsule that owns `op`.
Ref make_handle(std::unique_ptr<client::Op> op);

// Call each of these once. Function is subclassed in Python.
Ref make_launch_type();
Ref make_function_type();

// None, a bool, an int or a float.
Ref make_scalar(const client::Argument::Value& value);

}  // namespace opkiln::python
