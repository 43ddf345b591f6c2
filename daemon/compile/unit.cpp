#include "daemon/compile/unit.hpp"

#include "base/elf.hpp"
#include "client/protocol/limits.hpp"
#include "daemon/compile/remote.hpp"
#include "daemon/compile/tools.hpp"
#include "daemon/toolchain/libraries.hpp"

namespace opkiln::daemon {
namespace {

constexpr size_t k_most_kept_message_bytes = 64 << 10;

ToolResult run_tool(const ToolRun& run) {
  if (run.unit.kind == UnitKind::command) {
    return run_command(run);
  }
  switch (run.unit.toolchain.compiler) {
    case cache::Compiler::embedded:
      return run.unit.kind == UnitKind::kernel_list ? run_kernel_scan(run) : run_embedded(run);
    case cache::Compiler::system:
      return run.unit.kind == UnitKind::link ? run_linker(run) : run_cxx(run);
    case cache::Compiler::nvrtc:
      return run_nvrtc(run);
    default:
      return run_nvcc(run);
  }
}

// Runs the tool, and has the record name what it read.
ToolResult run_compile(const ToolRun& run, const Tool& tool, Built& built) {
  const CompileUnit& unit = run.unit;
  const bool is_cxx = unit.toolchain.compiler == cache::Compiler::system;
  const auto preprocessed = [&] { return preprocessed_digest(run.session, unit); };
  const std::vector<Source> sources = unit.set.sources + implied_includes(unit);
  const InputTracker tracker(unit.set.roots, sources, unit.set.options.defines);
  const auto before =
      is_cxx && tracker.foresees_untraced() ? std::optional(preprocessed()) : std::nullopt;
  ToolResult result = tool(run);
  const TrackedInputs tracked = tracker.finish(unit.all_roots(), result.readings);
  built.record.inputs = tracked.inputs;
  built.record.preprocessed = {tracked.is_untraced && is_cxx ? preprocessed() : cache::Digest{}};
  built.uncacheable = tracked.uncacheable;
  if (tracked.is_untraced && before && before != built.record.preprocessed[0]) {
    built.uncacheable.mark_input_changed("a header changed");
  } else if (tracked.is_untraced && !is_cxx &&
             (unit.kind == UnitKind::object || unit.kind == UnitKind::command)) {
    // nvcc preprocesses once for each target and once for the host, and shows only one of those.
    built.uncacheable.add({"it gives __has_include a macro, which cannot be followed under nvcc"});
  }
  return result;
}

ToolResult run_link(const ToolRun& run, Built& built) {
  const CompileOptions& options = run.unit.set.options;
  const Roots roots = link_roots(options, run.unit.toolchain.library_dirs);
  const std::int64_t start = next_file_tick();
  ToolResult result = run_tool(run);
  const Words read = run.unit.toolchain.linker_lists_inputs ? result.readings.files
                                                            : named_library_files(options, roots);
  const std::vector<Input> inputs = link_inputs(options, roots, read);
  for (const Input& input : inputs) {
    const std::string path = input.place.path(roots);
    if (file_stamp(path).value_or(FileStamp{}).changed_ns >= start) {
      built.uncacheable.mark_input_changed(path + " changed");
    }
  }
  built.record.link_inputs = tidy_inputs(encode_inputs(inputs));
  built.record.link_folders = link_roots(options, {}).size();
  return result;
}

cache::Requirements requirements_of(const CompileUnit& unit, const ToolResult& result,
                                    std::string_view artifact) {
  if (unit.kind == UnitKind::image) {
    return {.gpu_target = unit.toolchain.cuda->target,
            .min_driver = unit.toolchain.cuda->min_driver};
  }
  if (unit.kind != UnitKind::link && unit.kind != UnitKind::library) {
    return {};
  }
  cache::Requirements needs{unit.architecture, unit.toolchain.cpu_features + result.cpu_features};
  needs.libraries = libraries_needed_by(artifact);
  needs.glibc = glibc_needed(needs.libraries);
  return needs;
}

}  // namespace

std::vector<Source> implied_includes(const CompileUnit& unit) {
  const RootedPath& place = unit.set.sources[0].place;
  std::vector<Source> implied;
  if (unit.toolchain.compiler == cache::Compiler::nvcc) {
    implied.push_back({place, "#include <cuda_runtime.h>\n"});
  }
  for (const std::string& header : unit.set.options.forced_includes) {
    if (!header.starts_with('/')) {
      // Beside a file in /dev there is no header, so that the search starts at -iquote.
      implied.push_back({{.name = "/dev/null"}, fmt::format("#include \"{}\"\n", header)});
    }
  }
  return implied;
}

Built run_unit(const Session& session, const CompileUnit& unit, const ScratchDir& scratch) {
  if (session.remote_resources && can_run_remotely(unit)) {
    return run_remotely(session, unit, scratch);
  }
  return run_unit_with(session, unit, scratch, run_tool);
}

Built run_unit_with(const Session& session, const CompileUnit& unit, const ScratchDir& scratch,
                    const Tool& tool) {
  const ToolRun run{session, unit, scratch,
                    unit.output.empty() ? scratch / "opkiln_output" : unit.output};
  Built built{.record = {.fingerprint = unit.toolchain.fingerprint,
                         .toolchain = unit.toolchain.label,
                         .compiler = unit.toolchain.compiler}};
  ToolResult result =
      unit.kind == UnitKind::link ? run_link(run, built) : run_compile(run, tool, built);
  if (const std::string& option = unit.set.options.unaccounted; !option.empty()) {
    built.uncacheable.add({"opkiln cannot tell what the option " + option + " reads or writes"});
  }
  if (!unit.toolchain.is_unchanged(session)) {
    built.uncacheable.mark_input_changed("the compiler changed");
  }
  if (unit.output.empty() && unit.kind != UnitKind::kernel_list) {
    built.artifact = client::read_output(run.output);
  }
  built.record.target = result.target;
  built.record.details = std::move(result.signatures);
  built.record.requirements = requirements_of(unit, result, built.artifact);
  result.messages = trimmed_end(result.messages, " \n");
  if (!result.messages.empty() && !unit.hides_warnings) {
    built.record.messages = fmt::format("{} says of {}:\n{}", unit.toolchain.label, unit.name,
                                        result.messages.substr(0, k_most_kept_message_bytes));
    session.access.warn(built.record.messages);
  }
  return built;
}

void add_to_link(Built& link, const cache::Record& object, const UncacheableReason& uncacheable,
                 const Roots& roots) {
  std::vector<Input> inputs = decode_inputs(object.inputs);
  for (Input& input : inputs) {
    if (input.place.root != RootedPath::k_absolute) {
      input.place.root = roots.at(input.place.root).number_in_link.value_or(input.place.root);
    }
  }
  cache::Record& record = link.record;
  record.inputs = tidy_inputs(record.inputs + encode_inputs(inputs));
  record.preprocessed.push_back(object.preprocessed.empty() ? cache::Digest{}
                                                            : object.preprocessed[0]);
  if (!object.messages.empty() && record.messages.size() < k_most_kept_message_bytes) {
    record.messages += (record.messages.empty() ? "" : "\n") + object.messages;
  }
  link.uncacheable.add(uncacheable);
}

cache::Digest preprocessed_digest(const Session& session, const CompileUnit& unit) {
  const ScratchDir scratch(session.caller);
  (unit.kind == UnitKind::command ? preprocess_command
                                  : run_preprocessor)({session, unit, scratch, scratch / "text"});
  return cache::Digest::of(client::read_output(scratch / "text"));
}

std::string check_tool(const ToolRun& run, const Outcome& outcome, std::string_view verb) try {
  check_outcome(outcome, fmt::format("{} {}", verb, run.unit.name));
  return outcome.output;
} catch (const Error& error) {
  throw CompileError(error.what(), outcome.status);
}

}  // namespace opkiln::daemon
