// opkiln-worker [--bindings] JOB RESULT: does one job, so that a crash or hang in Clang stays here.
#include <algorithm>
#include <cstdlib>

#include "base/error.hpp"
#include "client/protocol/installation.hpp"
#include "client/protocol/limits.hpp"
#include "daemon/worker/backend.hpp"
#include "daemon/worker/bindings/bindings.hpp"
#include "daemon/worker/definitions.hpp"
#include "daemon/worker/epilogue.hpp"
#include "daemon/worker/frontend.hpp"

namespace opkiln::daemon {
namespace {

constexpr size_t k_most_shown_errors = 20;

class NeedsSystemCompiler : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

Words clang_arguments(const WorkerJob& job) {
  const std::string resources = client::installation().clang_resource_dir();
  // The sysroot keeps Clang from looking at the machine's compilers.
  Words words{"--target=" + job.architecture + "-unknown-linux-gnu", "--no-default-config",
              "--sysroot=" + resources, "-resource-dir=" + resources, "-nostdlibinc"};
  if (job.task == WorkerTask::scan_device || job.task == WorkerTask::list_definitions) {
    words.insert(words.end(), {"-xcuda", "--cuda-host-only", "-nocudainc", "-nocudalib",
                               "--cuda-path=" + resources, "-D__CUDACC__"});
  } else if (job.task == WorkerTask::build_host) {
    words.insert(words.end(), {"-fno-exceptions", "-fno-ident", "-fdebug-compilation-dir=.",
                               "-Wno-unused-command-line-argument"});
  }
  words.insert(words.end(), job.arguments.begin(), job.arguments.end());
  for (const std::string& folder : job.toolkit_dirs) {
    words.insert(words.end(), {"-idirafter", folder});
  }
  return words;
}

bool is_within(const Complaint& error, const Scanned& function) {
  return error.file == function.file && error.line >= function.first_line &&
         error.line <= function.last_line;
}

std::string text_of(const std::vector<Complaint>& errors) {
  std::string text;
  for (size_t index = 0; index < std::min(errors.size(), k_most_shown_errors); ++index) {
    text += errors[index].text;
  }
  return text;
}

void fail_on(const std::vector<Complaint>& errors, const WorkerJob& job) {
  const auto beyond_us = std::ranges::find_if(errors, &Complaint::another_compiler_may_accept);
  if (job.task == WorkerTask::build_host && beyond_us != errors.end()) {
    throw NeedsSystemCompiler(beyond_us->text);
  }
  if (!errors.empty()) {
    const bool lacks_header = std::ranges::any_of(errors, &Complaint::is_missing_header);
    fail("{}{}", text_of(errors),
         lacks_header ? "Add its folder to include_dirs, or to op.toml's `includes`." : "");
  }
}

bool ends_scan(const Complaint& error) { return error.is_fatal || error.file.empty(); }

// A scan for another compiler passes over what only that compiler need understand, because the
// epilogue has it confirm each signature.
FrontendResult scan_host(const WorkerJob& job, const WorkerSource& source) {
  FrontendResult scan = scan_source(source, clang_arguments(job));
  std::erase_if(scan.errors, [&](const Complaint& error) {
    return job.task == WorkerTask::scan_host && error.in_system_header && !ends_scan(error);
  });
  fail_on(scan.errors, job);
  for (const Scanned& scanned : scan.functions) {
    if (!scanned.is_understood) {
      fail("{}:{}: Clang cannot read a type among the parameters of {}. Use a simpler one.",
           scanned.file, scanned.first_line, scanned.function.name);
    }
  }
  return scan;
}

// Keeps what was asked for, and tells the instantiations their names.
void select_kernels(const WorkerJob& job, std::vector<Scanned>& found) {
  const bool wants_all = std::ranges::count(job.kernels, "") > 0;
  std::erase_if(found, [&](const Scanned& scanned) {
    return !wants_all && !scanned.is_instantiation && !scanned.function.is_variable();
  });
  for (Scanned& scanned : found) {
    if (scanned.is_instantiation) {
      scanned.qualified_name = job.kernels.at(std::stoul(scanned.function.name));
      scanned.function.name = scanned.qualified_name;
      scanned.address = "&" + scanned.qualified_name;
    }
  }
}

// What Clang does not understand keeps its name and gets no signature. Errors elsewhere are passed
// over, because the epilogue has the real compiler confirm each signature.
FrontendResult scan_device(const WorkerJob& job, WorkerSource source, std::string& unread) {
  source.text += "\n\n#line 1 \"<the kernel asked for>\"\n";
  for (size_t index = 0; index < job.kernels.size(); ++index) {
    if (!job.kernels[index].empty()) {
      source.text += fmt::format("auto* const {}{} = &{};\n", k_instantiation_prefix, index,
                                 job.kernels[index]);
    }
  }
  FrontendResult scan = scan_source(source, clang_arguments(job));
  select_kernels(job, scan.functions);
  std::erase_if(scan.errors,
                [](const Complaint& error) { return error.in_system_header && !ends_scan(error); });
  std::string doubts;
  for (Scanned& scanned : scan.functions) {
    const auto is_its = [&](const Complaint& error) { return is_within(error, scanned); };
    if (!scanned.function.is_variable() &&
        (!scanned.is_understood || std::ranges::any_of(scan.errors, is_its))) {
      scanned.function.symbol.clear();
      scanned.function.params.clear();
      doubts += fmt::format("Clang cannot read the declaration of {}.\n", scanned.function.name);
    }
  }
  for (const std::string& name : job.kernels) {
    if (!name.empty() && std::ranges::count(scan.functions, name, &Scanned::qualified_name) == 0) {
      doubts += fmt::format("{} is not a __global__ function.\n", name);
    }
  }
  if (!doubts.empty() || scan.functions.empty() || std::ranges::any_of(scan.errors, ends_scan)) {
    unread += text_of(scan.errors) + doubts;
  }
  return scan;
}

// An inline function in a header is seen once for each source that includes it.
void keep_new(std::vector<Scanned>& found, WorkerResult& result) {
  std::erase_if(found, [&](const Scanned& scanned) {
    const client::Function& function = scanned.function;
    if (!scanned.refusal.empty()) {
      fail("{}:{}: {} cannot be called: {}.", scanned.file, scanned.first_line, function.name,
           scanned.refusal);
    }
    const bool is_known = std::ranges::any_of(result.functions, [&](const client::Function& twin) {
      return twin.name == function.name && twin.symbol == function.symbol;
    });
    if (!is_known) {
      result.functions.push_back(function);
      result.addresses.push_back(scanned.address);
    }
    return is_known;
  });
}

void compile_and_link(const WorkerJob& job, WorkerResult& result) {
  enable_code_generators();
  Words objects;
  for (size_t index = 0; index < job.sources.size(); ++index) {
    const WorkerSource source{job.sources[index].path,
                              job.sources[index].text + result.epilogues[index]};
    objects.push_back(fmt::format("{}.{}.o", job.library, index));
    const FrontendResult compiled = compile_source(source, clang_arguments(job), objects.back());
    fail_on(compiled.errors, job);
    result.warnings += compiled.warnings;
  }
  // The missing symbols may be in the C++ or compiler runtime.
  if (const std::string complaints = link_library(objects, job.architecture, job.library);
      !complaints.empty()) {
    throw NeedsSystemCompiler(complaints);
  }
}

WorkerResult work(const WorkerJob& job) {
  if (job.task == WorkerTask::list_definitions) {
    return {.definitions = list_definitions(job, clang_arguments(job))};
  }
  WorkerResult result;
  const bool is_device = job.task == WorkerTask::scan_device;
  const Words unreported = job.toolkit_dirs + Words{client::installation().clang_resource_dir()};
  for (const WorkerSource& source : job.sources) {
    FrontendResult scan =
        is_device ? scan_device(job, source, result.unread) : scan_host(job, source);
    keep_new(scan.functions, result);
    result.epilogues.push_back((is_device ? device_epilogue : host_epilogue)(scan.functions));
    std::ranges::copy_if(
        scan.files_read, std::back_inserter(result.files_read), [&](const std::string& path) {
          return std::ranges::none_of(unreported,
                                      [&](auto& folder) { return path.starts_with(folder + "/"); });
        });
    append(result.missing_headers, scan.missing_headers);
    append(result.header_tests, scan.header_tests);
    result.macros = std::move(scan.macros);
  }
  if (job.task == WorkerTask::build_host) {
    compile_and_link(job, result);
  }
  return result;
}

WorkerResult work_or_complain(const WorkerJob& job) {
  try {
    return work(job);
  } catch (const NeedsSystemCompiler& reason) {
    return {.needs_system_compiler = reason.what()};
  } catch (const Error& error) {
    return {.error = error.what()};
  }
}

}  // namespace
}  // namespace opkiln::daemon

int main(int argc, char** argv) try {
  using namespace opkiln;
  using namespace opkiln::daemon;
  const bool is_bindings = argc == 4 && std::string_view(argv[1]) == "--bindings";
  if (argc != 3 && !is_bindings) {
    fail("only opkiln runs this program.");
  }
  const std::string job = client::read_output(argv[argc - 2]);
  write_file(argv[argc - 1], is_bindings ? pack(work_on_bindings(unpack<BindingsJob>(job)))
                                         : pack(work_or_complain(unpack<WorkerJob>(job))));
  // LLVM's destructors only cost time.
  std::_Exit(0);
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
