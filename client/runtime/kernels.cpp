#include "client/runtime/kernels.hpp"

#include "base/error.hpp"
#include "client/protocol/unnamed_variables.hpp"
#include "client/runtime/streams.hpp"

namespace opkiln::client {
namespace {

constexpr u8 k_unsigned_code = 1;  // DLPack's, after that of signed integers.

constinit Immortal<LazyMap<Kernels>> g_kernels;

std::string name_in_image(std::string_view name) {
  return is_instantiation(name) ? normalise_instantiation(name) : std::string(name);
}

// Whether a kernel could leave the address of a variable in what this points at.
bool can_receive_address(const Param& param, bool is_reinterpreted) {
  const DType& element = param.dtype;
  const bool is_wide_integer = element.bits == 64 && element.code <= k_unsigned_code;
  const bool is_untyped = is_reinterpreted || param.kind == ParamKind::opaque || element.bits == 0;
  const bool is_aligned_struct = element.code == k_struct_code && element.bits >= sizeof(void*);
  return param.nullable && param.writable && (is_untyped || is_wide_integer || is_aligned_struct);
}

}  // namespace

Kernels::Kernels(const LoadedOp& op)
    : m_device_sources(op.device_sources),
      m_has_variables(std::ranges::any_of(op.functions, &Function::is_variable)),
      m_has_unnamed_variables(
          std::ranges::count(op.functions, k_unnamed_variables, &Function::name) > 0),
      m_reinterprets_memory(
          std::ranges::count(op.functions, k_reinterpreted_memory, &Function::name) > 0),
      m_needs_one_image(needs_one_image(op.functions)) {}

const Kernels& Kernels::of(const LoadedOp& op) {
  return g_kernels->get(op.device_sources, [&] { return Kernels(op); });
}

Image Kernels::load(const GpuDevice& gpu, const Words& kernels, const Requester& requester) const {
  return {gpu, request_kernels({m_device_sources, kernels, gpu.target}, requester),
          m_has_unnamed_variables};
}

Kernels::Sharing& Kernels::sharing(const GpuDevice& gpu) const {
  return m_sharing[gpu.index].get([] { return Sharing(); });
}

void Kernels::replace_image(const GpuDevice& gpu, const std::string& name,
                            const Requester& requester, bool is_in_capture) const {
  Sharing& shared = sharing(gpu);
  const Image* earlier = shared.images.empty() ? nullptr : &shared.images.front();
  Words wanted = earlier != nullptr ? earlier->instantiations() : Words();
  wanted.push_back(is_instantiation(name) ? name : "");
  const auto refuse = [&](std::string_view obstacle) {
    fail(
        "cannot load {} now: the op's __device__ variables would have to move, and {}. Launch it "
        "once at the start, where an empty grid will do.",
        name, obstacle);
  };
  if (earlier != nullptr && !shared.obstacle.empty()) {
    refuse(shared.obstacle);
  }
  if (earlier != nullptr && is_in_capture) {
    refuse("a CUDA graph is being captured");
  }
  Image fuller = load(gpu, wanted, requester);
  fuller.note_initial_values();
  try {
    if (earlier != nullptr) {
      fuller.take_variables_from(*earlier);
    }
  } catch (const Error& error) {
    refuse(error.what());
  }
  shared.by_name.clear();
  shared.images.clear();
  shared.images.push_back(std::move(fuller));
}

const Image& Kernels::image_with(const GpuDevice& gpu, const std::string& name,
                                 const Requester& requester, bool is_in_capture) const {
  Sharing& shared = sharing(gpu);
  for (const Image& image : shared.images) {
    if (image.has(name) ||
        (!is_instantiation(name) && (m_needs_one_image || image.instantiations().empty()))) {
      return image;
    }
  }
  if (m_needs_one_image) {
    replace_image(gpu, name, requester, is_in_capture);
    return shared.images.front();
  }
  Image image = load(gpu, {is_instantiation(name) ? name : ""}, requester);
  for (const auto& [constant, bytes] : shared.constants) {
    image.write(image.variable(constant), bytes);
  }
  return shared.images.emplace_back(std::move(image));
}

Kernels::Found Kernels::find(const GpuDevice& gpu, std::string_view name,
                             std::optional<cuda::Handle> stream, const Requester& requester) const {
  if (!m_has_variables) {
    const Independent& loaded = m_independent[gpu.index].get([] { return Independent(); });
    return {loaded.by_name.get(name, [&] {
      const RelaxedCapture relaxed;
      const std::string exact = name_in_image(name);
      return is_instantiation(name)
                 ? load(gpu, {exact}, requester).kernels(exact)
                 : loaded.non_templates.get([&] { return load(gpu, {""}, requester); })
                       .kernels(exact);
    })};
  }
  Sharing& shared = sharing(gpu);
  std::unique_lock lock(shared.mutex);
  const bool is_in_capture =
      m_needs_one_image && stream && shared.obstacle.empty() && is_capturing(*stream);
  auto known = shared.by_name.find(name);
  if (known == shared.by_name.end()) {
    const RelaxedCapture relaxed;
    const std::string exact = name_in_image(name);
    Overloads overloads = image_with(gpu, exact, requester, is_in_capture).kernels(exact);
    known = shared.by_name.emplace(name, std::move(overloads)).first;
  }
  if (is_in_capture) {
    shared.obstacle = "a CUDA graph uses them";
  }
  return {known->second, std::move(lock), m_needs_one_image ? &shared.obstacle : nullptr,
          m_reinterprets_memory};
}

void Kernels::Found::launch(const Kernel& kernel, const Launch& launch, cuda::Handle stream,
                            void** arguments) const {
  kernel.launch(launch, stream, arguments);
  const Function& function = kernel.signature();
  const auto& grid = launch.shape.grid;
  if (obstacle != nullptr && obstacle->empty() && grid.x != 0 && grid.y != 0 && grid.z != 0 &&
      std::ranges::any_of(function.params, [&](const Param& param) {
        return can_receive_address(param, reinterprets_memory);
      })) {
    *obstacle = function.name + " may have written the address of one to a tensor";
  }
}

std::pair<Function, std::string> Kernels::read(const GpuDevice& gpu, const std::string& name,
                                               const Requester& requester) const {
  const std::lock_guard lock(sharing(gpu).mutex);
  const Image& image = image_with(gpu, name, requester);
  cuda::driver().synchronize();
  return {image.variable(name), image.read(image.variable(name))};
}

void Kernels::write(const GpuDevice& gpu, const std::string& name,
                    const std::function<std::string_view(const Function&)>& value_for,
                    const Requester& requester) const {
  Sharing& shared = sharing(gpu);
  const std::lock_guard lock(shared.mutex);
  const Function& variable = image_with(gpu, name, requester).variable(name);
  const std::string_view bytes = value_for(variable);
  cuda::driver().synchronize();
  for (const Image& image : shared.images) {
    image.write(image.variable(name), bytes);
  }
  if (variable.kind == FunctionKind::constant) {
    shared.constants[name] = bytes;
  }
}

}  // namespace opkiln::client
