// The native half of opkiln.torch.load.
#pragma once

#include "client/python/native/object.hpp"

namespace opkiln::python {

// Takes a dict of ExtensionSpec's fields, as bytes, and then those of ReplyOptions. Gives the path
// of the store's file or of a memory file, and a name for its contents.
Ref obtain_extension(PyObject* arguments);

// A folder on this machine that only this user can enter, as bytes.
Ref make_private_folder();

}  // namespace opkiln::python
