#include "client/runtime/kernels.hpp"

#include "base/error.hpp"
#include "client/protocol/unnamed_variables.hpp"

namespace opkiln::client {
namespace {

constinit Immortal<LazyMap<Kernels>> g_kernels;

std::string name_in_image(std::string_view name) {
  return is_instantiation(name) ? normalise_instantiation(name) : std::string(name);
}

}  // namespace

Kernels::Kernels(const LoadedOp& op)
    : m_device_sources(op.device_sources),
      m_has_variables(std::ranges::any_of(op.functions, &Function::is_variable)),
      m_has_unnamed_variables(
          std::ranges::count(op.functions, k_unnamed_variables, &Function::name) > 0),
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
                            const Requester& requester) const {
  Sharing& shared = sharing(gpu);
  const Image* earlier = shared.images.empty() ? nullptr : &shared.images.front();
  Words wanted = earlier != nullptr ? earlier->instantiations() : Words();
  wanted.push_back(is_instantiation(name) ? name : "");
  Image fuller = load(gpu, wanted, requester);
  fuller.note_initial_values();
  try {
    if (earlier != nullptr) {
      fuller.take_variables_from(*earlier);
    }
  } catch (const Error& error) {
    fail(
        "cannot load {} now: the op's __device__ variables would have to move, and {}. Launch it "
        "once at the start, where an empty grid will do.",
        name, error.what());
  }
  shared.by_name.clear();
  shared.images.clear();
  shared.images.push_back(std::move(fuller));
}

const Image& Kernels::image_with(const GpuDevice& gpu, const std::string& name,
                                 const Requester& requester) const {
  Sharing& shared = sharing(gpu);
  for (const Image& image : shared.images) {
    if (image.has(name) ||
        (!is_instantiation(name) && (m_needs_one_image || image.instantiations().empty()))) {
      return image;
    }
  }
  if (m_needs_one_image && !shared.is_pinned) {
    replace_image(gpu, name, requester);
    return shared.images.front();
  }
  Image image = load(gpu, {is_instantiation(name) ? name : ""}, requester);
  for (const Image& pinned : shared.images) {
    if (const std::string symbol = image.unnamed_variable_shared_with(pinned); !symbol.empty()) {
      fail(
          "cannot load {} now: it shares the variable {} with a kernel in a CUDA graph. Launch it "
          "once at the start, where an empty grid will do.",
          name, symbol);
    }
  }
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
      const std::string exact = name_in_image(name);
      return is_instantiation(name)
                 ? load(gpu, {exact}, requester).kernels(exact)
                 : loaded.non_templates.get([&] { return load(gpu, {""}, requester); })
                       .kernels(exact);
    })};
  }
  Sharing& shared = sharing(gpu);
  std::unique_lock lock(shared.mutex);
  if (m_needs_one_image && stream && !shared.is_pinned) {
    int status = 0;
    cuda::driver().stream_is_capturing(*stream, &status);
    shared.is_pinned = status != 0;
  }
  auto known = shared.by_name.find(name);
  if (known == shared.by_name.end()) {
    const std::string exact = name_in_image(name);
    const Image& image = image_with(gpu, exact, requester);
    known = shared.by_name.emplace(name, std::pair(&image, image.kernels(exact))).first;
  }
  const auto& [own, overloads] = known->second;
  const bool borrows = m_needs_one_image && own != &shared.images.front();
  return {overloads, std::move(lock), borrows ? &shared.images.front() : nullptr, own};
}

void Kernels::Found::launch(const Kernel& kernel, const Launch& launch, cuda::Handle stream,
                            void** arguments) const {
  if (home != nullptr) {
    own->copy_variables_from(*home, stream);
  }
  kernel.launch(launch, stream, arguments);
  if (home != nullptr) {
    home->copy_variables_from(*own, stream);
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
