// An op's kernels and variables, compiled and loaded into each GPU on first use. All but `of` need
// a ContextScope for that GPU.
#pragma once

#include <mutex>

#include "client/runtime/image.hpp"
#include "client/runtime/lazy.hpp"

namespace opkiln::client {

class Kernels {
 public:
  struct Found {
    const Overloads& overloads;
    std::unique_lock<std::mutex> lock;  // Keeps the op's variables where they are.
    std::string* obstacle = nullptr;    // Where a launch notes why they may not move any more.
    bool reinterprets_memory = false;

    void launch(const Kernel& kernel, const Launch& launch, cuda::Handle stream,
                void** arguments) const;
  };

  // Handles of the same code share one.
  static const Kernels& of(const LoadedOp& op);

  // For a launch on `stream`, if there is one.
  Found find(const GpuDevice& gpu, std::string_view name, std::optional<cuda::Handle> stream,
             const Requester& requester) const;

  // These two wait for the GPU. `value_for` gives the bytes for the variable as it is declared.
  std::pair<Function, std::string> read(const GpuDevice& gpu, const std::string& name,
                                        const Requester& requester) const;
  void write(const GpuDevice& gpu, const std::string& name,
             const std::function<std::string_view(const Function&)>& value_for,
             const Requester& requester) const;

 private:
  // An op with no variables takes no lock.
  struct Independent {
    Lazy<Image> non_templates;
    LazyMap<Overloads> by_name;
  };

  // Constants are written to each image. Variables that kernels can write need one image, which a
  // fuller one replaces when need be.
  struct Sharing {
    std::mutex mutex;
    std::list<Image> images;
    std::map<std::string, Overloads, std::less<>> by_name;
    std::map<std::string, std::string> constants;
    std::string obstacle;  // To moving the variables.
  };

  explicit Kernels(const LoadedOp& op);

  Image load(const GpuDevice& gpu, const Words& kernels, const Requester& requester) const;
  Sharing& sharing(const GpuDevice& gpu) const;
  const Image& image_with(const GpuDevice& gpu, const std::string& name, const Requester& requester,
                          bool is_in_capture = false) const;
  void replace_image(const GpuDevice& gpu, const std::string& name, const Requester& requester,
                     bool is_in_capture) const;

  std::string m_device_sources;
  bool m_has_variables;
  bool m_has_unnamed_variables;
  bool m_reinterprets_memory;
  bool m_needs_one_image;
  std::array<Lazy<Independent>, k_max_gpus> m_independent;
  std::array<Lazy<Sharing>, k_max_gpus> m_sharing;
};

}  // namespace opkiln::client
