#include "daemon/recipes/op/kernel_list.hpp"

#include "cache/details.hpp"
#include "daemon/compile/judge.hpp"
#include "daemon/compile/kernel_scan.hpp"

namespace opkiln::daemon {
namespace {

// Lists from before this one say nothing of unnamed variables.
constexpr const char* k_list_variant = "kernel list, revision 2";

CompileUnit listing_unit(const Session& session, const OpDescription& op) {
  return {.kind = UnitKind::kernel_list,
          .name = op.name,
          .toolchain = embedded_toolchain(),
          .set = op.device,
          .flags = op.device.options.flags,
          .architecture = session.caller.cpu.architecture,
          .kernels = {""},
          .needs_nvcc = op.compiler == "nvcc"};
}

bool seems_to_have_variables(const SourceSnapshot& snapshot) {
  for (const auto& [name, text] : snapshot.files) {
    for (const char* keyword : {"__device__", "__constant__", "__managed__", "static"}) {
      for (size_t at = 0; (at = text.find(keyword, at)) != text.npos; ++at) {
        const size_t end = text.find_first_of("(;=[", at);
        if (end != text.npos && text[end] != '(') {
          return true;
        }
      }
    }
  }
  return false;
}

// Why a list that suits the sources should be made again, where that is allowed.
std::string shortcoming_of(const Session& session, const OpDescription& op,
                           const cache::Record& list) {
  if (list.target == k_partial_list &&
      list.fingerprint != listing_toolkits(session, listing_unit(session, op))) {
    return "it was made without a header that may be here";
  }
  if (list.variant == k_list_variant) {
    return "";
  }
  // The first release kept the sources as a list's artifact, and those must not be published.
  if (list.artifact_size > 0 && session.purpose == Purpose::prewarm && publishes(session.access)) {
    return "it holds the sources";
  }
  return seems_to_have_variables(take_snapshot(op.device, decode_inputs(list.inputs))) &&
                 can_build_kernels(session, listing_unit(session, op))
             ? "an earlier opkiln made it, and may have missed variables"
             : "";
}

}  // namespace

Obtained obtain_kernel_list(Builder& builder, const Session& session, const OpDescription& op) {
  // Any worker's list will do, since each kernel's own build confirms its signature.
  const Expectation expected{.roots = op.device.roots,
                             .units = [&] { return std::vector{listing_unit(session, op)}; }};
  const auto judge_list = [&](const cache::Record& record) {
    const Verdict verdict = judge(session, record, expected);
    const std::string shortcoming =
        verdict.rank && session.may_compile() ? shortcoming_of(session, op, record) : "";
    if (!shortcoming.empty()) {
      return Verdict::other_toolchain(shortcoming);
    }
    const int recency = record.version + (record.variant == k_list_variant ? 1 : 0);
    return verdict.rank ? Verdict{record.target == k_partial_list ? 0 : recency} : verdict;
  };
  const auto build = [&](const Session& shared) {
    const CompileUnit unit = listing_unit(shared, op);
    Built built = run_unit(shared, unit, ScratchDir(shared.caller));
    if (built.record.target == k_partial_list) {
      built.record.fingerprint = listing_toolkits(shared, unit);
    }
    return built;
  };
  RequestKey key = op.device.key("scan");
  key.add("compiler", op.compiler == "nvcc" ? "nvcc" : "auto");
  return builder.obtain(session, {.key = key,
                                  .op = op.name,
                                  .kind = "scan",
                                  .variant = k_list_variant,
                                  .failure_key = op.device.folders(),
                                  .judge = judge_list,
                                  .build = build,
                                  .present_inputs = [&] { return op.device.present_inputs(); }});
}

DeviceSources device_sources(const OpDescription& op, const cache::Record& list) {
  const auto declared = cache::details_of<client::Functions>(list);
  return {.name = op.name,
          .built_in = op.built_in,
          .has_variables = std::ranges::any_of(declared, &client::Function::is_variable),
          .needs_one_image = client::needs_one_image(declared),
          .needs_nvcc = op.compiler == "nvcc",
          .flags = op.device.options.flags,
          .defines = op.device.options.defines,
          .unaccounted = op.device.options.unaccounted,
          .snapshot = pack(take_snapshot(op.device, decode_inputs(list.inputs)))};
}

}  // namespace opkiln::daemon
