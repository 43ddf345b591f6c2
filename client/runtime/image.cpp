#include "client/runtime/image.hpp"

#include <cstring>

#include "base/elf.hpp"
#include "base/error.hpp"
#include "client/runtime/streams.hpp"

namespace opkiln::client {
namespace {

// A larger variable is taken to hold data, and no addresses from its initialiser.
constexpr std::size_t k_largest_table = 64 << 10;

Words global_symbols(const std::string& image) {
  if (image.starts_with(ELFMAG)) {
    return symbols_in_section(image, ".nv.global") + symbols_in_section(image, ".nv.global.init");
  }
  Words symbols;
  // In PTX, such as ".global .align 4 .b8 NAME[12] = {1, 2};".
  for (const std::string& line : split(image, "\n")) {
    if (line.find(".global .align") != line.npos && !line.starts_with(".extern")) {
      symbols.push_back(split(line.substr(0, line.find_first_of("[=;")), " ").back());
    }
  }
  return symbols;
}

// The Itanium ABI starts a function's static with _ZZ. It ends template arguments with E, and a
// name in a namespace, which starts with _ZN, with one more. Virtual tables start with _ZT.
bool is_static_or_instance(std::string_view symbol) {
  return symbol.starts_with("_ZZ") || (symbol.starts_with("_Z") && !symbol.starts_with("_ZT") &&
                                       symbol.ends_with(symbol.starts_with("_ZN") ? "EE" : "E"));
}

}  // namespace

Image::Image(const GpuDevice& gpu, LoadedKernels loaded, bool has_unnamed_variables)
    : m_gpu(gpu), m_functions(std::move(loaded.kernels)) {
  cuda::driver().module_load(&m_module, loaded.image.data());
  for (const std::string& symbol : has_unnamed_variables ? global_symbols(loaded.image) : Words()) {
    if (is_static_or_instance(symbol) &&
        std::ranges::count(m_functions, symbol, &Function::symbol) == 0) {
      m_functions.push_back({.name = symbol, .kind = FunctionKind::variable, .symbol = symbol});
    }
  }
}

bool Image::has(std::string_view name) const {
  return std::ranges::count(m_functions, name, &Function::name) > 0;
}

Words Image::instantiations() const {
  Words names;
  for (const Function& function : m_functions) {
    if (is_instantiation(function.name)) {
      names.push_back(function.name);
    }
  }
  return names;
}

Overloads Image::kernels(std::string_view name) const {
  Overloads found;
  for (const Function& function : m_functions) {
    if (function.name == name && !function.is_variable()) {
      found.emplace_back(m_gpu, m_module, function);
    }
  }
  if (found.empty()) {
    fail(
        "the op has no kernel named '{0}' for this GPU; a template needs its arguments, as in "
        "'{0}<float>'",
        name);
  }
  return found;
}

const Function& Image::variable(std::string_view name) const {
  const auto found = std::ranges::find(m_functions, name, &Function::name);
  if (found == m_functions.end() || !found->is_variable()) {
    fail("the op has no variable named '{}' for this GPU; declare it outside any #if", name);
  }
  return *found;
}

Image::Storage Image::storage_of(const Function& variable) const {
  Storage storage;
  cuda::driver().module_get_global(&storage.address, &storage.size, m_module,
                                   variable.symbol.c_str());
  return storage;
}

std::string Image::read(const Function& variable) const {
  const Storage storage = storage_of(variable);
  std::string bytes(storage.size, '\0');
  copy_from_gpu(bytes.data(), storage.address, storage.size);
  return bytes;
}

void Image::write(const Function& variable, std::string_view bytes) const {
  copy_to_gpu(storage_of(variable).address, bytes.data(), bytes.size());
}

void Image::note_initial_values() {
  for (const Function& function : m_functions) {
    if (function.is_variable() && storage_of(function).size <= k_largest_table) {
      m_initial_values[function.name] = read(function);
    }
  }
}

// Words that nobody has written stay as the new image has them, since they may be its addresses.
std::string Image::carried_value(const Function& variable, std::string fresh) const {
  std::vector<Storage> own;
  for (const Function& other : m_functions) {
    if (other.is_variable()) {
      own.push_back(storage_of(other));
    }
  }
  const std::string now = read(variable);
  const auto initial = m_initial_values.find(variable.name);
  for (std::size_t at = 0; at < now.size(); at += sizeof(cuda::Address)) {
    const std::string_view word = std::string_view(now).substr(at, sizeof(cuda::Address));
    if (initial != m_initial_values.end() && initial->second.compare(at, word.size(), word) == 0) {
      continue;
    }
    cuda::Address address = 0;
    std::memcpy(&address, word.data(), word.size());
    if (std::ranges::any_of(own, [&](Storage it) { return address - it.address < it.size; })) {
      fail("its variable {} holds the address of one", variable.name);
    }
    fresh.replace(at, word.size(), word);
  }
  return fresh;
}

void Image::take_variables_from(const Image& earlier) const {
  cuda::driver().synchronize();
  for (const Function& function : earlier.m_functions) {
    if (!function.is_variable()) {
      continue;
    }
    const auto initial = earlier.m_initial_values.find(function.name);
    // A symbol with internal linkage may be spelled otherwise in each build.
    if (has(function.name) || initial == earlier.m_initial_values.end() ||
        initial->second != earlier.read(function)) {
      const Function& own = variable(function.name);
      write(own, earlier.carried_value(function, read(own)));
    }
  }
}

}  // namespace opkiln::client
