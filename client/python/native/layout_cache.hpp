// Remembers how an optimizer's tensors lie in memory, and tells in one pass whether they still do.
//
// A roster keeps no tensor alive, so that whoever drops or offloads one gets the memory back. It
// finds each anew through the optimizer's groups and state, and trusts nothing but what it reads.
#pragma once

#include <opkiln/op.h>

#include <vector>

#include "client/python/native/object.hpp"

namespace opkiln::python {

// Some parameters, or their gradients, or one kind of their state. Ops take it as a list.
struct Column {
  // Null unless `object` is one.
  static const Column* of(PyObject* object);

  Ref layout_cache;             // Which holds the shapes and strides.
  std::vector<Tensor> tensors;  // At least one, all on one device.
  std::vector<Ref> objects;
};

// TensorLayoutCache(param_groups, state, keys). Call this once.
Ref make_layout_cache_type();

}  // namespace opkiln::python
