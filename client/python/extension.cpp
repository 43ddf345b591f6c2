#include "client/python/extension.hpp"

#include <dlfcn.h>
#include <elf.h>

#include <span>

#include "client/extension.hpp"
#include "client/places.hpp"
#include "client/runtime/lazy.hpp"
#include "client/runtime/mapping.hpp"

namespace opkiln::python {
namespace {

// By digest. They stay open, since a module's __file__ names one.
constinit client::Immortal<client::LazyMap<const client::MemoryFile*>> g_extension_files;
constinit client::Immortal<client::LazyMap<std::string>> g_first_digests;  // By name.

client::ExtensionSpec read_extension_spec(PyObject* fields) {
  const auto field = [&](const char* name) { return own(PyMapping_GetItemString(fields, name)); };
  const auto text = [&](const char* name) { return std::string(view_bytes(field(name).get())); };
  const auto words = [&](const char* name) { return read_strings(field(name).get()); };
  return {.name = text("name"),
          .directory = text("directory"),
          .sources = words("sources"),
          .texts = read_string_map(field("texts").get()),
          .cflags = words("cflags"),
          .cuda_cflags = words("cuda_cflags"),
          .ldflags = words("ldflags"),
          .torch_dir = text("torch_dir"),
          .torch_includes = words("torch_includes"),
          .python_include = text("python_include"),
          .python_abi = text("python_abi"),
          .cuda_home = text("cuda_home"),
          .nvcc = text("nvcc")};
}

client::BuiltExtension request_without_gil(const client::ExtensionSpec& spec) {
  GilReleased gil;
  return client::request_extension(spec, [&gil] { return gil.interrupted(); });
}

// g++ makes the statics of inline functions and templates unique in the process, which would hand
// an edited extension the values of its earlier self. Only torch's own must stay shared.
void unshare_statics(std::string& library, const std::string& torch_dir) {
  void* torch = dlopen((torch_dir + "/lib/libtorch_python.so").c_str(), RTLD_LAZY | RTLD_NOLOAD);
  const auto& header = *reinterpret_cast<const Elf64_Ehdr*>(library.data());
  const std::span sections(reinterpret_cast<const Elf64_Shdr*>(&library[header.e_shoff]),
                           header.e_shnum);
  for (const Elf64_Shdr& table : sections) {
    const size_t count = table.sh_type == SHT_DYNSYM ? table.sh_size / sizeof(Elf64_Sym) : 0;
    for (Elf64_Sym& symbol :
         std::span(reinterpret_cast<Elf64_Sym*>(library.data() + table.sh_offset), count)) {
      const char* name = &library[sections[table.sh_link].sh_offset + symbol.st_name];
      if (ELF64_ST_BIND(symbol.st_info) == STB_GNU_UNIQUE &&
          (torch == nullptr || dlsym(torch, name) == nullptr)) {
        symbol.st_info = ELF64_ST_INFO(STB_WEAK, ELF64_ST_TYPE(symbol.st_info));
      }
    }
  }
}

}  // namespace

Ref obtain_extension(PyObject* fields) {
  const client::ExtensionSpec spec = read_extension_spec(fields);
  client::BuiltExtension built = request_without_gil(spec);
  const client::MemoryFile* file = g_extension_files->get(built.digest, [&] {
    if (g_first_digests->get(spec.name, [&] { return built.digest; }) != built.digest) {
      unshare_statics(built.bytes, spec.torch_dir);
    }
    return new client::MemoryFile(spec.name, built.bytes);
  });
  return own(Py_BuildValue("ys", file->path().c_str(), built.digest.c_str()));
}

Ref make_private_folder() {
  return own(PyBytes_FromString(client::runtime_dir(client::describe_caller()).c_str()));
}

}  // namespace opkiln::python
