#include "daemon/recipes/command/source_scan.hpp"

#include <set>

#include "base/file.hpp"
#include "base/parallel_for.hpp"
#include "base/process_facts.hpp"
#include "client/protocol/arch.hpp"
#include "client/protocol/installation.hpp"
#include "client/protocol/launchers.hpp"
#include "client/protocol/limits.hpp"
#include "daemon/compile/tools.hpp"
#include "daemon/recipes/command/command.hpp"

namespace opkiln::daemon {
namespace {

constexpr std::uint64_t k_bytes_per_scan = 1 << 30;

// The #include and #define lines at its start, without the comments among them, and the rest.
std::pair<std::string, std::string> cut_after_includes(std::string_view text) {
  std::string includes;
  for (text = without_byte_order_mark(text); !text.empty();) {
    text.remove_prefix(std::min(text.find_first_not_of(" \t\r\n"), text.size()));
    const std::string_view line = text.substr(0, text.find('\n'));
    const bool is_directive = line.starts_with("#include") || line.starts_with("#define");
    if (text.starts_with("/*") && contains(text.substr(2), "*/")) {
      text.remove_prefix(text.find("*/", 2) + 2);
    } else if (!contains(line, "\\") &&
               (line.starts_with("//") || (is_directive && !contains(line, "/*")))) {
      includes += is_directive ? std::string(line) + "\n" : "";
      text.remove_prefix(line.size());
    } else {
      break;
    }
  }
  return {includes, std::string(text)};
}

std::set<Arch> targets_among(const std::vector<Flag>& flags) {
  std::set<Arch> targets;
  for (const Flag& flag : flags) {
    const std::string value = flag.effect == Effect::target ? flag.value.value_or("") : "";
    const size_t code = contains(value, "code=") ? value.find("code=") : 0;
    for (const std::string& word : split(value.substr(code), "=,[]\"")) {
      if (const auto arch = parse_target(word)) {
        targets.insert(
            {*arch, {arch->capability, arch->suffix, arch->ptx || flag.name == "-arch"}});
      }
    }
  }
  return targets;
}

// Those of nvcc's that headers ask about. The list of targets is a part of CUB's names.
Words macros_of_nvcc(const CudaInstall& nvcc, const CommandLine& line,
                     const std::set<Arch>& targets) {
  Words capabilities;
  for (const Arch& target : targets) {
    const std::string number = std::to_string(target.capability * 10);
    append(capabilities, std::ranges::count(capabilities, number) == 0 ? Words{number} : Words{});
  }
  Words macros{fmt::format("-D__CUDACC_VER_MAJOR__={}", nvcc.version / 1000),
               fmt::format("-D__CUDACC_VER_MINOR__={}", nvcc.version % 1000 / 10),
               "-D__CUDACC_VER_BUILD__=0",
               "-D__CUDA_ARCH_LIST__=" + (targets.empty() ? "750" : join(capabilities, ","))};
  const std::string all = join(line.arguments, " ");
  append(macros,
         contains(all, "-extended-lambda") ? Words{"-D__CUDACC_EXTENDED_LAMBDA__"} : Words{});
  append(macros,
         contains(all, "-relaxed-constexpr") ? Words{"-D__CUDACC_RELAXED_CONSTEXPR__"} : Words{});
  return macros;
}

// Every file of every package has these headers, so none of them registers anything for one.
bool is_of_platform(const Root& root) {
  return root.skips_prescan || contains(root.path, client::k_launcher_folders) ||
         contains(root.path, "/include/python3");
}

// Throws Error, with the reason, for a file that its flags keep from being deferred.
WorkerJob job_for(const Session& session, ScannedSource& source) {
  const Placeholder& placeholder = source.placeholder;
  const CommandLine line = read_command_line(placeholder.fixed_command, session.caller);
  // "native" would mean whichever node builds it.
  for (const char* flag :
       {"-march=native", "-mcpu=native", "-fvisibility=hidden", "-fvisibility=protected",
        "-fvisibility=internal", "-flto", "-dlto", "lto_", "-fno-gnu-unique"}) {
    if (std::ranges::any_of(line.options, [&](auto& word) {
          return !word.starts_with("-I") && contains(word, flag);
        })) {
      fail("it has the option {}", flag);
    }
  }
  const CudaInstall nvcc = nvcc_at(placeholder.fixed_command[0], session.caller);
  const Toolchain host = nvcc_toolchain(session, nvcc, line.arguments);
  if (host.is_clang) {
    fail("with Clang as its host compiler, it would not share inline variables with other files");
  }
  const std::vector<Flag> flags = parse_flags(line.arguments, Dialect::nvcc);
  const std::set<Arch> targets = targets_among(flags);
  source.targets = transformed(targets, target_name);
  CompileOptions options(Dialect::nvcc);
  options.add(line.options, session.caller.directory);
  const std::string resources = client::installation().clang_resource_dir();
  const std::string standard = value_of(flags, "-std");
  WorkerJob job{
      .task = WorkerTask::list_definitions,
      .architecture = session.caller.cpu.architecture,
      .arguments = Words{"-std=" + (standard.empty() ? "c++17" : standard), "-fclang-abi-compat=17",
                         "-include", resources + "/cuda/as_nvcc.h"} +
                   macros_of_nvcc(nvcc, line, targets) + host_macros_in(line.arguments) +
                   options.macro_arguments(),
      .toolkit_dirs = nvcc.include_dirs};
  for (const Root& root : placeholder.roots) {
    if (root.role != Root::source) {
      append(job.arguments, {is_of_platform(root)       ? "-isystem"
                             : root.role == Root::quote ? "-iquote"
                                                        : "-I",
                             root.path});
    }
  }
  append(job.toolkit_dirs, transformed(host.roots, &Root::path));
  return job;
}

std::vector<Definitions> run_scan(const Session& session, WorkerJob job) {
  const ScratchDir scratch(session.caller);
  job.library = scratch / "opkiln_part";
  const Words files{scratch / "opkiln_job", scratch / "opkiln_result"};
  write_file(files[0], pack(job));
  const Outcome outcome = session.run(
      {.arguments = Words{client::installation().worker()} + files, .directory = scratch.path()});
  check_outcome(outcome, "read it");
  return unpack<WorkerResult>(client::read_output(files[1])).definitions;
}

// Leaves in `files_read` those of the package, which must then stay with it.
void settle_inputs(ScannedSource& source) {
  const Placeholder& placeholder = source.placeholder;
  Words& files = source.found.files_read;
  std::erase_if(files, [&](const std::string& path) {
    return path.starts_with(client::installation().clang_resource_dir()) ||
           std::ranges::any_of(placeholder.roots, [&](const Root& root) {
             return is_of_platform(root) && path.starts_with(root.prefix());
           });
  });
  placeholder.require_unchanged(files);
  // The survey also has what only the GPU's pass includes.
  for (const Input& input : decode_inputs(placeholder.inputs)) {
    if (input.state != Input::file) {
      continue;
    }
    if (input.place.root == RootedPath::k_absolute) {
      fail("it names the header {} by its whole path", input.place.name);
    }
    if (!is_of_platform(placeholder.roots[input.place.root])) {
      files.push_back(input.place.path(placeholder.roots));
    }
  }
}

struct ScanGroup {
  WorkerJob job;
  std::vector<ScannedSource*> sources;
};

void scan_group(const Session& link, const ScanGroup& group) {
  std::vector<Definitions> results;
  try {
    results = run_scan(group.sources[0]->placeholder.session_from(link), group.job);
  } catch (const Error&) {
    // Clang has crashed.
  }
  results.resize(group.sources.size(), {.obstacle = "Clang cannot read it"});
  for (size_t index = 0; index < results.size(); ++index) {
    ScannedSource& source = *group.sources[index];
    source.found = std::move(results[index]);
    try {
      settle_inputs(source);
    } catch (const Error& error) {
      source.found.obstacle = error.what();
    }
  }
}

}  // namespace

std::vector<ScannedSource> scan_sources(const Session& link,
                                        const std::vector<Placeholder>& placeholders) {
  std::vector<ScannedSource> sources;
  for (const Placeholder& placeholder : placeholders) {
    if (placeholder.is_cuda) {
      sources.push_back({placeholder});
    }
  }
  std::vector<ScanGroup> groups;
  std::map<std::string, size_t> numbers;
  for (ScannedSource& source : sources) {
    try {
      const std::string& path = source.placeholder.source;
      WorkerJob job = job_for(source.placeholder.session_from(link), source);
      const auto [includes, rest] = cut_after_includes(client::read_source(path));
      const auto [known, is_new] =
          numbers.emplace(pack(job) + parent_of(path) + "\n" + includes, groups.size());
      if (is_new) {
        job.sources = {{path, includes}};
        groups.push_back({std::move(job)});
      }
      groups[known->second].job.sources.push_back({path, rest});
      groups[known->second].sources.push_back(&source);
    } catch (const Error& error) {
      source.found.obstacle = error.what();
    }
  }
  const auto width =
      std::clamp<std::uint64_t>(available_memory() / k_bytes_per_scan, 1, link.job_limit());
  parallel_for(groups.size(), width, [&](size_t index) { scan_group(link, groups[index]); });
  return sources;
}

}  // namespace opkiln::daemon
