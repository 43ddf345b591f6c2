#include "client/runtime/op.hpp"

#include <dlfcn.h>

#include <algorithm>

#include "base/text.hpp"
#include "client/runtime/binding.hpp"
#include "client/runtime/call_context.hpp"
#include "client/runtime/kernels.hpp"
#include "client/runtime/mapping.hpp"
#include "client/runtime/scalar.hpp"

namespace opkiln::client {
namespace {

template <class... Values>
[[noreturn]] void refuse_use(fmt::format_string<Values...> format, Values&&... values) {
  throw Error(ErrorKind::type, fmt::format(format, std::forward<Values>(values)...));
}

// A template's signature is known only once it is compiled, and the GPU decides for what.
const GpuDevice& gpu_for_template(std::string_view name, std::span<const Argument> arguments) {
  const Argument* on_cpu = nullptr;
  for (const Argument& argument : arguments) {
    if (const auto* given = std::get_if<TensorArgument>(&argument.value)) {
      if (const Device device = usable_device(given->tensor.device); device.is_cuda()) {
        return gpu_device(device.index);
      }
      on_cpu = on_cpu == nullptr && given->tensor.ndim > 0 ? &argument : on_cpu;
    }
  }
  if (on_cpu != nullptr) {
    throw Error(ErrorKind::value,
                fmt::format("{}() argument {} is on the CPU, but a kernel takes CUDA tensors", name,
                            on_cpu->keyword.empty() ? std::to_string(on_cpu - arguments.data() + 1)
                                                    : fmt::format("'{}'", on_cpu->keyword)));
  }
  return current_gpu_device();
}

auto passing_of(const Param& param) {
  return std::tie(param.kind, param.dtype, param.writable, param.default_value);
}

}  // namespace

Op::Op(const OpSpec& spec, const Requester& requester) : m_loaded(request_op(spec, {}, requester)) {
  ReplyOptions options;
  std::string first_fault;
  while (!m_loaded.library.digest.empty()) {
    try {
      if (m_library = map_library(name(), m_loaded.library); m_library != nullptr) {
        break;
      }
      options.in_memory = true;  // The store's file has been evicted by now.
    } catch (const Error& error) {
      if (!m_loaded.library.is_foreign) {
        throw;
      }
      options.refused.push_back(m_loaded.library.digest);
      first_fault = first_fault.empty() ? fmt::format("{}.\n", error.what()) : first_fault;
    }
    try {
      m_loaded = request_op(spec, options, requester);
    } catch (const Error& error) {
      throw Error(error.kind(), first_fault + error.what());
    }
  }
  m_loaded.library = {};
  m_thunks = std::vector<Lazy<Thunk>>(functions().size());
}

std::vector<std::string> Op::public_names() const {
  std::vector<std::string> names;
  for (const Function& function : functions()) {
    if (!function.name.starts_with('_') && !function.name.starts_with("opkiln::")) {
      names.push_back(function.name);
    }
  }
  return names;
}

const Function& Op::find(std::string_view wanted) const {
  std::string_view stem = wanted.substr(0, wanted.find('<'));
  stem = stem.substr(0, stem.find_last_not_of(' ') + 1);
  for (const Function& function : functions()) {
    if (function.name == stem &&
        (!is_instantiation(wanted) || function.kind == FunctionKind::kernel_template)) {
      return function;
    }
  }
  const std::vector<std::string> known = public_names();
  throw Error(ErrorKind::value,
              fmt::format("op {} has no {} '{}'; it has {}", name(),
                          is_instantiation(wanted) ? "kernel template" : "function", stem,
                          known.empty() ? "none, as only extern \"C\" functions and kernels count"
                                        : join(known, ", ")));
}

Thunk Op::thunk(const Function& function) const {
  return m_thunks[&function - functions().data()].get([&] {
    void* address = m_library != nullptr ? dlsym(m_library, function.symbol.c_str()) : nullptr;
    if (address == nullptr) {
      fail("the library of op {} lacks {}; `opkiln verify` checks the store", name(),
           function.name);
    }
    return reinterpret_cast<Thunk>(address);
  });
}

const Kernels& Op::kernels() const {
  return *m_kernels.get([this] {
    if (m_loaded.device_sources.empty()) {
      fail("op {} has no kernels; list its .cu files in op.toml's `sources`", name());
    }
    return &Kernels::of(m_loaded.device_sources);
  });
}

Argument::Value Op::call(const Function& function, std::span<Argument> arguments,
                         const Framework& framework, Arena& arena) const {
  if (function.kind != FunctionKind::host) {
    refuse_use("{0} is a kernel, so it needs a grid and a block: {0}[grid, block](...)",
               function.name);
  }
  CallContext context(*this, function, framework);
  const Binding binding = bind_arguments(function, arguments, &context, arena);
  if (binding.takes_context) {
    context.open(binding.device);
  }
  u64 result = 0;
  const char* exception = thunk(function)(binding.values.data(), &result);
  context.close();
  if (exception != nullptr) {
    fail("{}() threw an exception: {}", function.name, exception);
  }
  return function.result ? load_scalar(*function.result, &result).value() : Argument::Value{};
}

void Op::launch(const Function& function, std::string_view kernel_name, const LaunchShape& shape,
                std::span<Argument> arguments, const Framework& framework, Arena& arena) const {
  if (function.kind == FunctionKind::host) {
    refuse_use("{} is a host function, so it takes no grid and block", function.name);
  }
  const bool is_template = function.kind == FunctionKind::kernel_template;
  if (is_template && !is_instantiation(kernel_name)) {
    refuse_use("{0} is a template, so it needs its arguments, as in op[\"{0}<float>\"]",
               function.name);
  }
  std::optional<Binding> binding;
  if (!is_template) {
    binding = bind_arguments(function, arguments, nullptr, arena);
  }
  const GpuDevice& gpu = !binding                    ? gpu_for_template(kernel_name, arguments)
                         : binding->device.is_cuda() ? gpu_device(binding->device.index)
                                                     : current_gpu_device();
  ContextScope scope(gpu);
  const Kernel& kernel =
      kernels().find(gpu, is_template ? kernel_name : function.name, framework.requester);
  if (is_template) {
    binding = bind_arguments(kernel.signature(), arguments, nullptr, arena);
  } else if (!std::ranges::equal(function.params, kernel.signature().params, {}, passing_of,
                                 passing_of)) {
    fail(
        "the parameters of {} are not the same for every GPU or compiler. Make it a template, or "
        "declare them outside any #if.",
        function.name);
  }
  kernel.launch(shape, framework.stream, binding->values.data());
  scope.close();
}

}  // namespace opkiln::client
