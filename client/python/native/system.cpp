#include "client/python/native/system.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <set>

#include "base/descriptor.hpp"
#include "base/elf.hpp"
#include "base/process_facts.hpp"
#include "client/protocol/arch.hpp"
#include "client/protocol/cpu.hpp"
#include "client/protocol/settings.hpp"
#include "client/protocol/torch_build.hpp"
#include "client/runtime/gpus.hpp"

namespace opkiln::python {
namespace {

// A lazy library lists there what its deferred files are built for.
constexpr std::string_view k_deferred_targets = ".opkiln_targets";

// Mapped, so that only the pages that are looked at are read.
class MappedLibrary {
 public:
  explicit MappedLibrary(PyObject* path) {
    const std::string name(view_bytes(path));
    const Descriptor file(open(name.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    struct stat status{};
    const bool is_open = file && fstat(file.get(), &status) == 0;
    const size_t size = S_ISREG(status.st_mode) ? status.st_size : 0;
    void* start = size == 0 ? nullptr : mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.get(), 0);
    if (!is_open || start == MAP_FAILED) {
      PyErr_SetFromErrnoWithFilename(PyExc_OSError, name.c_str());
      throw PythonError{};
    }
    m_mapping.reset(start, [size](void* mapping) { munmap(mapping, size); });
    bytes = {static_cast<const char*>(start), size};
    if (!is_sound_elf(bytes)) {
      throw Error(ErrorKind::value, name + " is not a 64-bit library, or is cut short");
    }
  }

  std::string_view bytes;

 private:
  std::shared_ptr<void> m_mapping;
};

// nvcc's container of device code: a header, and then images that each have their own.
struct FatbinHeader {
  std::uint32_t magic;
  std::uint16_t version;
  std::uint16_t header_size;
  std::uint64_t size;
};

struct FatbinImage {
  enum Kind : std::uint16_t { ptx = 1, cubin = 2 } kind;
  std::uint16_t version;
  std::uint32_t header_size;
  std::uint64_t size;
  char unused[12];
  std::uint32_t capability;
  char more_unused[8];
  std::uint64_t flags;
};

// Removes a header and what it describes from the start of `bytes`, and returns both.
template <class Header>
std::pair<Header, std::string_view> take_fatbin_part(std::string_view& bytes) {
  Header header{};
  bytes.copy(reinterpret_cast<char*>(&header), sizeof header);
  if (header.header_size < sizeof header || header.header_size > bytes.size() ||
      header.size > bytes.size() - header.header_size) {
    throw Error(ErrorKind::value, "the library's device code is damaged");
  }
  const std::string_view body = bytes.substr(header.header_size, header.size);
  bytes.remove_prefix(header.header_size + header.size);
  return {header, body};
}

std::set<std::string> fatbin_targets(std::string_view section) {
  std::set<std::string> targets;
  for (size_t start = 0; (start = section.find("\x50\xED\x55\xBA")) != section.npos;) {
    section.remove_prefix(start);
    for (auto images = take_fatbin_part<FatbinHeader>(section).second; !images.empty();) {
      const FatbinImage image = take_fatbin_part<FatbinImage>(images).first;
      const char suffix = (image.flags >> 20 & 1) != 0   ? 'a'
                          : (image.flags >> 21 & 1) != 0 ? 'f'
                                                         : 0;
      if (image.kind == FatbinImage::ptx || image.kind == FatbinImage::cubin) {
        targets.insert(target_name(
            {static_cast<int>(image.capability), suffix, image.kind == FatbinImage::ptx}));
      }
    }
  }
  return targets;
}

void add_to_list(const Ref& list, const Ref& item) {
  if (PyList_Append(list.get(), item.get()) != 0) {
    throw PythonError{};
  }
}

// Decoded as file names are.
Ref make_names(const auto& names) {
  Ref list = own(PyList_New(0));
  for (const std::string& name : names) {
    add_to_list(list, own(PyUnicode_DecodeFSDefaultAndSize(name.data(), std::ssize(name))));
  }
  return list;
}

Ref describe_library(PyObject* arguments) {
  const MappedLibrary library(PyTuple_GetItem(arguments, 0));
  const std::string_view file = library.bytes;
  const Ref needed = make_names(dynamic_strings(file, DT_NEEDED));
  const Ref run_paths =
      make_names(dynamic_strings(file, DT_RUNPATH) + dynamic_strings(file, DT_RPATH));
  const bool has_device_code = !section_named(file, ".nv_fatbin").empty() ||
                               !section_named(file, k_deferred_targets).empty();
  return own(Py_BuildValue("OOOi", needed.get(), run_paths.get(),
                           has_device_code ? Py_True : Py_False,
                           glibc_needed(libraries_needed_by(file))));
}

Ref library_symbols(PyObject* arguments) {
  const MappedLibrary library(PyTuple_GetItem(arguments, 0));
  const bool wants_defined = to_integer(PyTuple_GetItem(arguments, 1)) != 0;
  Words names;
  read_dynamic_symbols(library.bytes, [&](const Elf64_Sym& symbol, const std::string& name) {
    const bool is_defined = symbol.st_shndx != SHN_UNDEF;
    if (is_defined == wants_defined && !name.empty() &&
        (is_defined || ELF64_ST_BIND(symbol.st_info) != STB_WEAK)) {
      names.push_back(name);
    }
  });
  return make_names(names);
}

Ref library_targets(PyObject* arguments) {
  const MappedLibrary library(PyTuple_GetItem(arguments, 0));
  std::set<std::string> targets = fatbin_targets(section_named(library.bytes, ".nv_fatbin"));
  for (const std::string& target : split(section_named(library.bytes, k_deferred_targets), " ")) {
    targets.insert(target);
  }
  return make_names(targets);
}

Ref library_variables(PyObject* arguments) {
  const MappedLibrary library(PyTuple_GetItem(arguments, 0));
  Words names;
  read_dynamic_symbols(library.bytes, [&](const Elf64_Sym& symbol, const std::string& name) {
    const int type = ELF64_ST_TYPE(symbol.st_info);
    if (symbol.st_shndx != SHN_UNDEF && ELF64_ST_BIND(symbol.st_info) == STB_GLOBAL &&
        (type == STT_OBJECT || type == STT_TLS)) {
      names.push_back(name);
    }
  });
  return make_names(names);
}

Ref library_run_path_patches(PyObject* arguments) {
  const MappedLibrary library(PyTuple_GetItem(arguments, 0));
  const std::string run_path(view_bytes(PyTuple_GetItem(arguments, 1)));
  Ref patches = own(PyList_New(0));
  for (const auto& [offset, bytes] : run_path_patches(library.bytes, run_path)) {
    add_to_list(patches, own(Py_BuildValue("nO", offset, make_bytes(bytes).get())));
  }
  return patches;
}

Ref has_library(PyObject* arguments) {
  const std::string name(view_bytes(PyTuple_GetItem(arguments, 0)));
  return share(is_on_library_path(name, read_strings(PyTuple_GetItem(arguments, 1))) ? Py_True
                                                                                     : Py_False);
}

Ref find_torch_build(PyObject* arguments) {
  const auto torch = client::find_torch(read_strings(PyTuple_GetItem(arguments, 0)));
  return make_names(torch ? Words{torch->folder, torch->version, torch->cuda, torch->commit}
                          : Words{});
}

Ref parse_targets(PyObject* arguments) {
  Words names;
  for (const Arch& arch : parse_arch_list(to_string(PyTuple_GetItem(arguments, 0)))) {
    names.push_back(target_name(arch));
  }
  return make_names(names);
}

Ref target_serves_gpu(PyObject* arguments) {
  const auto target = parse_target(to_string(PyTuple_GetItem(arguments, 0)));
  const auto gpu = parse_target(to_string(PyTuple_GetItem(arguments, 1)));
  return share(target && gpu && target_serves(*target, {gpu->capability}) ? Py_True : Py_False);
}

Ref list_gpus(PyObject*) {
  Ref gpus = own(PyList_New(0));
  for (const client::GpuInfo& gpu : client::list_gpus().gpus) {
    add_to_list(gpus, make_names(Words{gpu.name, target_name({gpu.capability})}));
  }
  return gpus;
}

Ref cpu_features(PyObject*) { return make_names(client::detect_cpu().features); }

Ref switches(PyObject*) {
  const client::Settings settings = client::read_settings(client::describe_caller());
  return own(
      Py_BuildValue("{sisi}", "no_compile", settings.no_compile, "verbose", settings.verbose));
}

Ref free_memory(PyObject*) { return own(PyLong_FromUnsignedLongLong(available_memory())); }

template <Ref (*Body)(PyObject*), Py_ssize_t Count>
PyObject* with_arguments(PyObject*, PyObject* arguments) {
  return guarded([&] {
    if (PyTuple_Size(arguments) != Count) {
      throw Error(ErrorKind::type, fmt::format("it takes {} arguments", Count));
    }
    return Body(arguments);
  });
}

PyMethodDef g_system_functions[] = {
    {"describe_library", with_arguments<describe_library, 1>, METH_VARARGS},
    {"library_symbols", with_arguments<library_symbols, 2>, METH_VARARGS},
    {"library_targets", with_arguments<library_targets, 1>, METH_VARARGS},
    {"library_variables", with_arguments<library_variables, 1>, METH_VARARGS},
    {"available_memory", with_arguments<free_memory, 0>, METH_VARARGS},
    {"run_path_patches", with_arguments<library_run_path_patches, 2>, METH_VARARGS},
    {"is_on_library_path", with_arguments<has_library, 2>, METH_VARARGS},
    {"find_torch", with_arguments<find_torch_build, 1>, METH_VARARGS},
    {"parse_targets", with_arguments<parse_targets, 1>, METH_VARARGS},
    {"target_serves", with_arguments<target_serves_gpu, 2>, METH_VARARGS},
    {"list_gpus", with_arguments<list_gpus, 0>, METH_VARARGS},
    {"cpu_features", with_arguments<cpu_features, 0>, METH_VARARGS},
    {"switches", with_arguments<switches, 0>, METH_VARARGS},
    {}};

}  // namespace

void add_system_functions(PyObject* module) {
  if (PyModule_AddFunctions(module, g_system_functions) != 0) {
    throw PythonError{};
  }
}

}  // namespace opkiln::python
