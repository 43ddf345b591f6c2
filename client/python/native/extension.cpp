#include "client/python/native/extension.hpp"

#include <dlfcn.h>

#include "base/elf.hpp"
#include "client/protocol/folders.hpp"
#include "client/runtime/lazy.hpp"
#include "client/runtime/mapping.hpp"

namespace opkiln::python {
namespace {

constinit client::Immortal<client::LazyMap<std::string>> g_memory_files;   // By digest.
constinit client::Immortal<client::LazyMap<std::string>> g_first_digests;  // By name.

// g++ makes the statics of inline functions and templates unique in the process, which would hand
// an edited extension the values of its earlier self. Only torch's own must stay shared.
void unshare_statics(std::string& library, const std::string& torch_dir) {
  void* torch = dlopen((torch_dir + "/lib/libtorch_python.so").c_str(), RTLD_LAZY | RTLD_NOLOAD);
  edit_dynamic_symbols(library, [&](Elf64_Sym& symbol, const std::string& name) {
    if (ELF64_ST_BIND(symbol.st_info) == STB_GNU_UNIQUE &&
        (torch == nullptr || dlsym(torch, name.c_str()) == nullptr)) {
      symbol.st_info = ELF64_ST_INFO(STB_WEAK, ELF64_ST_TYPE(symbol.st_info));
    }
  });
}

client::ServedFile obtain_file(const client::ExtensionSpec& spec, client::ReplyOptions options) {
  GilReleased gil;
  client::ServedFile file = client::request_extension(spec, options, gil.requester());
  const std::string& first = g_first_digests->get(spec.name, [&] { return file.digest; });
  if (file.digest != first && !file.path.empty()) {
    options = {.in_memory = true, .refused = options.refused};
    file = client::request_extension(spec, options, gil.requester());
  }
  if (file.digest != first) {
    unshare_statics(file.bytes, spec.torch_dir);
    file.digest.insert(0, "v");
  }
  if (file.path.empty()) {
    file.path = g_memory_files->get(
        file.digest, [&] { return client::make_memory_file(spec.name, file.bytes); });
  }
  return file;
}

}  // namespace

Ref obtain_extension(PyObject* arguments) {
  PyObject* fields = nullptr;
  int in_memory = 0;
  int with_warnings = 0;
  PyObject* refused = nullptr;
  if (PyArg_ParseTuple(arguments, "OOpp", &fields, &refused, &in_memory, &with_warnings) == 0) {
    throw PythonError{};
  }
  const auto spec = read_struct<client::ExtensionSpec>(fields);
  const client::ServedFile file =
      obtain_file(spec, {in_memory != 0, with_warnings != 0, read_strings(refused)});
  return own(Py_BuildValue("ysi", file.path.c_str(), file.digest.c_str(), file.is_foreign ? 1 : 0));
}

Ref make_private_folder() {
  return own(PyBytes_FromString(client::runtime_dir(client::describe_caller()).c_str()));
}

}  // namespace opkiln::python
