#include "daemon/extension/object.hpp"

#include <algorithm>

#include "client/error.hpp"
#include "daemon/extension/nvcc.hpp"
#include "daemon/extension/precompiled.hpp"
#include "daemon/files.hpp"
#include "daemon/host/text_compile.hpp"
#include "daemon/inputs/input_watch.hpp"

namespace opkiln::daemon {
namespace {

bool blames_precompiled_header(std::string_view output) {
  constexpr std::string_view k_signs[] = {"internal compiler error", "PCH", "precompiled header",
                                          "AST file"};
  return std::ranges::any_of(k_signs, [&](auto sign) { return output.find(sign) != output.npos; });
}

class ObjectBuild {
 public:
  ObjectBuild(const ExtensionJob& job, const ExtensionUnit& unit, const CompilerInput& input)
      : m_job(job), m_unit(unit), m_input(input), m_scratch(job.session.caller) {}

  Built build(const std::optional<PrecompiledHeader>& header) const {
    const InputWatch watch(users_roots(), walked_sources(), m_unit.set.options.defines);
    const Words read = m_unit.is_cuda
                           ? compile_with_nvcc(m_job, m_unit, m_input, m_scratch, output())
                           : compile_cxx(header);
    TrackedInputs tracked = watch.finish(m_input.set.roots, read);
    if (header && !header->is_current()) {
      tracked.unrepeatable = "one of torch's headers changed while it was compiled";
    }
    if (m_unit.is_cuda && !m_unit.is_inline && read_source(m_unit.path()) != m_unit.source().text) {
      tracked.unrepeatable = m_unit.path() + " changed while it was compiled";
    }
    if (ExtensionTools(m_job.session, m_job.plan).fingerprint != m_job.tools.fingerprint) {
      tracked.unrepeatable = "the compiler changed while it ran";
    }
    return {.record = {.fingerprint = m_input.compiler.fingerprint,
                       .toolchain = m_input.compiler.label,
                       .inputs = encode_inputs(tracked.inputs)},
            .artifact = read_file(output()),
            .unrepeatable = tracked.unrepeatable};
  }

 private:
  std::string output() const { return m_scratch / "unit.o"; }

  // Walking torch's thousands of headers beforehand would take a second. Their ctimes must do.
  Roots users_roots() const {
    Roots roots = m_unit.set.roots;
    for (size_t index = 0; index < roots.size(); ++index) {
      if (m_unit.root_numbers[index] < m_job.plan.torch_roots.size()) {
        roots[index].role = Root::source;
      }
    }
    return roots;
  }

  std::vector<Source> walked_sources() const {
    std::vector<Source> sources = m_unit.set.sources;
    if (m_unit.is_cuda) {
      sources.push_back({m_unit.source().place, "#include <cuda_runtime.h>\n"});
    }
    return sources;
  }

  Words compile_cxx(const std::optional<PrecompiledHeader>& header) const {
    TextCompile job{
        .action = fmt::format("compile {} of {}", m_unit.source().place.name, m_job.plan.spec.name),
        .path = m_unit.path(),
        .text = m_unit.source().text,
        .arguments = m_input.compiler.flags + m_input.set.preprocessor_arguments(),
        .output = output()};
    if (header) {
      try {
        return compile_after(*header, job);
      } catch (const client::Error& error) {
        if (!blames_precompiled_header(error.what())) {
          throw;
        }
        header->discard();
      }
    }
    return compile_text(m_job.session, *m_input.compiler.host, job, m_scratch);
  }

  Words compile_after(const PrecompiledHeader& header, TextCompile job) const {
    append(job.arguments, header.arguments(m_scratch));
    return compile_text(m_job.session, *m_input.compiler.host, job, m_scratch) +
           header.files_read();
  }

  const ExtensionJob& m_job;
  const ExtensionUnit& m_unit;
  const CompilerInput& m_input;
  ScratchDir m_scratch;
};

}  // namespace

Obtained obtain_object(const ExtensionJob& job, const ExtensionUnit& unit) {
  const CompilerInput input(unit.set, job.tools.compiler_of(unit));
  Need need = input.need(job, "object");
  if (auto hit = job.builder.find_before_building(job.session, need)) {
    return {std::move(*hit)};
  }
  const auto header = PrecompiledHeader::obtain(job, unit);
  need.build = [&] { return ObjectBuild(job, unit, input).build(header); };
  need.remake_key = [&] { return input.need(job, need.kind).key; };
  return job.builder.obtain(job.session, need);
}

}  // namespace opkiln::daemon
