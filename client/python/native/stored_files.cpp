#include "client/python/native/stored_files.hpp"

#include "client/protocol/connection.hpp"

namespace opkiln::python {
namespace {

Ref make_files(const client::NamedFiles& files) {
  Ref dictionary = own(PyDict_New());
  for (const auto& [name, bytes] : files) {
    if (PyDict_SetItem(dictionary.get(), make_bytes(name).get(), make_bytes(bytes).get()) != 0) {
      throw PythonError{};
    }
  }
  return dictionary;
}

}  // namespace

PyObject* find_files(PyObject*, PyObject* fields) {
  return guarded([&] {
    Descriptor build_lock;
    const client::FoundFiles found = [&, spec = read_struct<client::FilesSpec>(fields)] {
      GilReleased gil;
      return client::find_files(spec, build_lock, gil.requester());
    }();
    const Ref files = make_files(found.files);
    return own(Py_BuildValue("yOi", found.digest.c_str(), files.get(),
                             found.digest.empty() ? build_lock.release() : -1));
  });
}

PyObject* keep_files(PyObject*, PyObject* fields) {
  return guarded([&] {
    const client::FoundFiles kept = [spec = read_struct<client::FilesSpec>(fields)] {
      GilReleased gil;
      return client::keep_files(spec, gil.requester());
    }();
    return own(Py_BuildValue("yO", kept.digest.c_str(), make_files(kept.files).get()));
  });
}

PyObject* withdrawals(PyObject*, PyObject* kind) {
  return guarded([&] {
    return make_bytes([spec = view_bytes(kind)] {
      GilReleased gil;
      return client::ask_daemon(client::MessageKind::withdrawals, spec, {}, gil.requester());
    }());
  });
}

PyObject* files_folder(PyObject*, PyObject*) {
  return guarded([] {
    return make_bytes([] {
      GilReleased gil;
      return client::files_folder(gil.requester());
    }());
  });
}

}  // namespace opkiln::python
