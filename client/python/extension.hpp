// The native half of opkiln.torch.load.
#pragma once

#include "client/python/object.hpp"

namespace opkiln::python {

// `fields` is a dict of ExtensionSpec's members, as bytes. Gives the path of a memory file that
// holds the result for as long as this process lives, and its digest.
Ref obtain_extension(PyObject* fields);

// A folder on this machine that only this user can enter, as bytes.
Ref make_private_folder();

}  // namespace opkiln::python
