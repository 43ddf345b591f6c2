#include "daemon/extension/job.hpp"

#include "daemon/build/miss.hpp"

namespace opkiln::daemon {
namespace {

// torch's headers take this much in g++ or nvcc.
constexpr std::uint64_t k_torch_compile_bytes = std::uint64_t{2} << 30;

}  // namespace

CompilerInput::CompilerInput(const SourceSet& given, const ExtensionCompiler& chosen)
    : set(given), compiler(chosen) {
  set.roots.insert(set.roots.end(), compiler.roots.begin(), compiler.roots.end());
}

Need CompilerInput::need(const ExtensionJob& job, const std::string& kind) const {
  return {.key = job.plan.key_of(set, kind),
          .op = job.plan.spec.name,
          .kind = kind,
          .variant = set.sources.front().place.name,
          .circumstances = set.folders(),
          .expected_memory = k_torch_compile_bytes,
          .judge = [this](const cache::Record& record) {
            if (record.fingerprint != compiler.fingerprint) {
              return toolchain_differs(compiler.label, record);
            }
            return Verdict::serves_unless(first_change(record.inputs, set.roots));
          }};
}

}  // namespace opkiln::daemon
