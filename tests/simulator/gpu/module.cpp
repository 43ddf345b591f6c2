#include "tests/simulator/gpu/module.hpp"

#include <elf.h>

namespace simulator {
namespace {

Image read_image(const char* image, const Gpu& gpu) {
  if (std::strncmp(image, ELFMAG, SELFMAG) == 0) {
    return {.cubin = read_cubin(image)};
  }
  if (is_fat_binary(image)) {
    return read_fat_binary(image, gpu);
  }
  require(std::strstr(image, ".target") != nullptr, CUDA_ERROR_INVALID_IMAGE,
          "this is neither a cubin nor PTX");
  return {.ptx = image};
}

Target target_of_ptx(const ptx::Module& syntax) {
  const int version = syntax.version;
  const int regular = version >= 70 ? 1000 * (version / 10 + 4) + 10 * (version % 10) : 10000;
  return {.is_ptx = true,
          .capability = std::stoi(syntax.target),
          .suffix = syntax.target.back() > '9' ? syntax.target.back() : '\0',
          .least_driver = version == 65                    ? 10020
                          : version >= 86 && version <= 88 ? regular + 10
                                                           : regular};
}

}  // namespace

Module::Module(const Gpu& home, const char* image, Memory& memory)
    : gpu(home), m_image(read_image(image, home)) {
  // A cubin's own PTX is nearer to what would run than that of an older architecture.
  const bool has_own = m_image.cubin && !m_image.cubin->ptx.empty();
  syntax = ptx::parse_module(has_own ? m_image.cubin->ptx : m_image.ptx);
  target = m_image.cubin ? m_image.cubin->target : target_of_ptx(syntax);
  target.require_loadable(gpu);
  for (const auto& [name, function] : syntax.functions) {
    addresses.emplace(name, k_function_window + 16 * addresses.size());
  }
  for (const auto& [name, variable] : syntax.variables) {
    if (variable.space == ptx::Space::global) {
      add_variable(name, variable.size, memory);
    }
  }
  for (const auto& [name, variable] : syntax.variables) {
    initialise(variable);
  }
  if (m_image.cubin && syntax.target.empty()) {
    for (const auto& [name, initial] : m_image.cubin->variables) {
      add_variable(name, initial.size(), memory);
      initial.copy(reinterpret_cast<char*>(addresses[name] + k_host_view_offset), initial.size());
    }
  }
}

void Module::add_variable(std::string_view name, u64 bytes, Memory& memory) {
  const Range range = memory.allocate(gpu, std::max<u64>(bytes, 1)).range;
  m_variables.emplace(name, range);
  addresses.emplace(name, range.begin);
}

void Module::initialise(const ptx::Variable& declared) const {
  u64 offset = k_host_view_offset;
  for (const ptx::Term& term : declared.initial) {
    const auto named = addresses.find(term.name);
    require(term.name.empty() || named != addresses.end(), CUDA_ERROR_INVALID_PTX, "there is no {}",
            term.name);
    const u64 bits = term.bits_as(declared.type) + (term.name.empty() ? 0 : named->second);
    std::memcpy(reinterpret_cast<char*>(variable(declared.name).begin + offset), &bits,
                declared.type.size());
    offset += declared.type.size();
  }
}

Kernel& Module::kernel(std::string_view name) {
  const KernelFacts* assembled = nullptr;
  if (m_image.cubin && m_image.cubin->kernels.contains(name)) {
    assembled = &m_image.cubin->kernels.find(name)->second;
  }
  const auto found = syntax.functions.find(name);
  const ptx::Function* source =
      found != syntax.functions.end() && found->second.is_kernel ? &found->second : nullptr;
  require(m_image.cubin ? assembled != nullptr : source != nullptr, CUDA_ERROR_NOT_FOUND,
          "the image has no {}", name);
  return m_kernels.try_emplace(std::string(name), *this, name, assembled, source).first->second;
}

Range Module::variable(std::string_view name) const {
  const auto found = m_variables.find(name);
  require(found != m_variables.end(), CUDA_ERROR_NOT_FOUND, "the image has no {}", name);
  return found->second;
}

}  // namespace simulator
