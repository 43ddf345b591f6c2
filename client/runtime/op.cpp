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

void refuse_variable(const Function& function) {
  if (function.is_variable()) {
    refuse_use("{} is a variable, which has get() and set()", function.name);
  }
}

const GpuDevice& gpu_numbered(std::optional<int> index) {
  return index ? gpu_device(*index) : current_gpu_device();
}

std::optional<int> gpu_among(std::span<const Argument> arguments) {
  for (const Argument& argument : arguments) {
    const auto* given = std::get_if<TensorArgument>(&argument.value);
    if (given != nullptr && usable_device(given->tensor.device).is_cuda()) {
      return given->tensor.device.index;
    }
  }
  return std::nullopt;
}

// For a kernel whose parameters are not known until it is built, which would need a GPU.
void refuse_cpu_tensors(std::string_view name, std::span<const Argument> arguments) {
  for (const Argument& argument : arguments) {
    const auto* given = std::get_if<TensorArgument>(&argument.value);
    if (given != nullptr && given->tensor.ndim > 0) {
      throw Error(
          ErrorKind::value,
          fmt::format("{}() argument {} is on the CPU, but a kernel takes CUDA tensors", name,
                      argument.keyword.empty() ? std::to_string(&argument - arguments.data() + 1)
                                               : fmt::format("'{}'", argument.keyword)));
    }
  }
}

std::string parameter_list(const Kernel& kernel) {
  Words types;
  std::ranges::transform(kernel.signature().params, std::back_inserter(types), &Param::type);
  return fmt::format("({})", join(types, ", "));
}

const Kernel& choose_overload(const Overloads& overloads, std::span<Argument> arguments,
                              Arena& arena) {
  if (overloads.size() == 1) {
    return overloads.front();
  }
  std::vector<const Kernel*> fitting;
  Words verdicts;
  for (const Kernel& kernel : overloads) {
    try {
      bind_arguments(kernel.signature(), arguments, nullptr, arena);
      fitting.push_back(&kernel);
      verdicts.push_back(parameter_list(kernel) + " takes them");
    } catch (const Error& error) {
      verdicts.push_back(parameter_list(kernel) + ": " + error.what());
    }
  }
  if (fitting.size() != 1) {
    refuse_use("{} is overloaded, and {}:\n  {}", overloads.front().signature().name,
               fitting.empty() ? "none takes these arguments"
                               : "these arguments fit several. Give each its own name",
               join(verdicts, "\n  "));
  }
  return *fitting.front();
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
    if (!function.name.starts_with('_') && !function.name.starts_with("opkiln::") &&
        std::ranges::count(names, function.name) == 0) {
      names.push_back(function.name);
    }
  }
  return names;
}

const Function& Op::find(std::string_view wanted) const {
  const std::string_view stem = trimmed(wanted.substr(0, wanted.find('<')), " ");
  for (const Function& function : functions()) {
    if (function.name == stem &&
        is_instantiation(wanted) == (function.kind == FunctionKind::kernel_template)) {
      return function;
    }
  }
  const auto bare_template = std::ranges::find(functions(), wanted, &Function::name);
  if (bare_template != functions().end()) {
    return *bare_template;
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
      fail("the library of op {} lacks {}; `opkiln verify` checks the cache", name(),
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
    return &Kernels::of(m_loaded);
  });
}

Argument::Value Op::call(const Function& function, std::span<Argument> arguments,
                         const Framework& framework, Arena& arena) const {
  if (function.kind != FunctionKind::host) {
    refuse_variable(function);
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

void Op::launch(const Function& function, std::string_view kernel_name, const Launch& launch,
                std::span<Argument> arguments, const Framework& framework, Arena& arena) const {
  if (function.kind == FunctionKind::host) {
    refuse_use("{} is a host function, so it takes no grid and block", function.name);
  }
  refuse_variable(function);
  const bool is_template = function.kind == FunctionKind::kernel_template;
  if (is_template && !is_instantiation(kernel_name)) {
    refuse_use("{0} is a template, so it needs its arguments, as in op[\"{0}<float>\"]",
               function.name);
  }
  // Only the build for the GPU knows the parameters for sure. The list's serve to tell a caller
  // without a GPU what is wrong.
  const std::optional<int> index = gpu_among(arguments);
  if (!index && function.symbol.empty()) {
    refuse_cpu_tensors(kernel_name, arguments);
  } else if (!index && std::ranges::count(functions(), function.name, &Function::name) == 1) {
    bind_arguments(function, arguments, nullptr, arena);
  }
  const GpuDevice& gpu = gpu_numbered(index);
  ContextScope scope(gpu);
  const Kernels::Found found = kernels().find(gpu, is_template ? kernel_name : function.name,
                                              framework.stream, framework.requester);
  const Kernel& kernel = choose_overload(found.overloads, arguments, arena);
  found.launch(kernel, launch, framework.stream,
               bind_arguments(kernel.signature(), arguments, nullptr, arena).values.data());
  order_before(framework.followers, framework.stream);
  scope.close();
}

Functions Op::signatures(std::string_view kernel_name, std::optional<int> index,
                         const Requester& requester) const {
  const GpuDevice& gpu = gpu_numbered(index);
  const ContextScope scope(gpu);
  const Kernels::Found found = kernels().find(gpu, kernel_name, std::nullopt, requester);
  Functions declared;
  std::ranges::transform(found.overloads, std::back_inserter(declared), &Kernel::signature);
  return declared;
}

std::pair<Function, std::string> Op::read(const Function& variable, std::optional<int> index,
                                          const Requester& requester) const {
  const GpuDevice& gpu = gpu_numbered(index);
  const ContextScope scope(gpu);
  return kernels().read(gpu, variable.name, requester);
}

void Op::write(const Function& variable, std::optional<int> index, std::span<Argument> value,
               const Framework& framework, Arena& arena) const {
  const GpuDevice& gpu = gpu_numbered(index ? index : gpu_among(value));
  const ContextScope scope(gpu);
  const auto value_for = [&](Function declared) {
    declared.name += ".set";
    const Binding binding = bind_arguments(declared, value, nullptr, arena);
    if (binding.device.is_cuda() && binding.device.index != gpu.index) {
      throw Error(ErrorKind::value,
                  fmt::format("{}() for cuda:{} got a tensor on {}", declared.name, gpu.index,
                              device_name(binding.device)));
    }
    return std::string_view(static_cast<char*>(binding.values[0]), declared.params[0].size);
  };
  kernels().write(gpu, variable.name, value_for, framework.requester);
}

}  // namespace opkiln::client
