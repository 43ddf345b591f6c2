// opkiln-worker JOB RESULT: does one WorkerJob, so that a crash or a hang in Clang stays here.
#include <algorithm>
#include <cstdlib>

#include "base/error.hpp"
#include "client/protocol/installation.hpp"
#include "client/protocol/limits.hpp"
#include "daemon/worker/backend.hpp"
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
  if (job.task == WorkerTask::scan_device) {
    words.insert(words.end(), {"-xcuda", "--cuda-host-only", "-nocudainc", "-nocudalib",
                               "--cuda-path=" + resources, "-I" + resources + "/cuda", "-include",
                               "opkiln_prelude.h"});
  } else if (job.task == WorkerTask::build_host) {
    words.insert(words.end(), {"-fno-exceptions", "-fno-ident", "-fdebug-compilation-dir=.",
                               "-Wno-unused-command-line-argument"});
  }
  words.insert(words.end(), job.arguments.begin(), job.arguments.end());
  return words;
}

bool is_within(const Complaint& error, const Scanned& function) {
  return error.file == function.file && error.line >= function.first_line &&
         error.line <= function.last_line;
}

// Clang's recovery turns an unknown type into int, so an error may mean a wrong signature. A scan
// for another compiler still passes over what only that compiler need understand, because the
// epilogue has it confirm each signature.
bool spoils_scan(const Complaint& error, const WorkerJob& job,
                 const std::vector<Scanned>& functions) {
  if (job.task == WorkerTask::build_host || error.is_fatal || error.file.empty()) {
    return true;
  }
  if (job.task == WorkerTask::scan_host) {
    return !error.in_system_header;
  }
  return functions.empty() || std::ranges::any_of(functions, [&](const Scanned& kernel) {
           return is_within(error, kernel);
         });
}

void fail_on(const std::vector<Complaint>& errors, const WorkerJob& job) {
  std::string text;
  for (size_t index = 0; index < std::min(errors.size(), k_most_shown_errors); ++index) {
    if (job.task == WorkerTask::build_host && errors[index].another_compiler_may_accept) {
      throw NeedsSystemCompiler(errors[index].text);
    }
    text += errors[index].text;
  }
  if (!errors.empty()) {
    const bool lacks_header = std::ranges::any_of(errors, &Complaint::is_missing_header);
    fail("{}{}", text,
         lacks_header ? "Add its folder to include_dirs, or to op.toml's `includes`." : "");
  }
}

// An inline function in a header is seen once for each source that includes it.
void keep_new(std::vector<Scanned>& found, std::vector<client::Function>& known) {
  std::erase_if(found, [&](const Scanned& scanned) {
    const client::Function& function = scanned.function;
    if (!scanned.refusal.empty()) {
      fail("{}:{}: {} cannot be called: {}.", scanned.file, scanned.first_line, function.name,
           scanned.refusal);
    }
    const auto twin = std::ranges::find(known, function.name, &client::Function::name);
    if (twin == known.end()) {
      known.push_back(function);
      return false;
    }
    if (twin->symbol != function.symbol) {
      fail("{}:{}: the kernel {} is overloaded. Give each a name of its own.", scanned.file,
           scanned.first_line, function.name);
    }
    return true;
  });
}

FrontendResult scan_for(const WorkerJob& job, WorkerSource source) {
  if (!job.instantiation.empty()) {
    source.text += fmt::format("\n\n#line 1 \"<the kernel asked for>\"\nauto* const {} = &{};\n",
                               k_instantiation_variable, job.instantiation);
  }
  FrontendResult scan = scan_source(source, clang_arguments(job));
  std::erase_if(scan.errors,
                [&](const Complaint& error) { return !spoils_scan(error, job, scan.functions); });
  fail_on(scan.errors, job);
  if (!job.instantiation.empty()) {
    if (scan.functions.empty()) {
      fail("{} is not a __global__ function.", job.instantiation);
    }
    scan.functions[0].function.name = scan.functions[0].qualified_name = job.instantiation;
  }
  return scan;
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
  WorkerResult result;
  for (const WorkerSource& source : job.sources) {
    FrontendResult scan = scan_for(job, source);
    keep_new(scan.functions, result.functions);
    result.epilogues.push_back(job.task == WorkerTask::scan_device ? device_epilogue(scan.functions)
                                                                   : host_epilogue(scan.functions));
    std::ranges::copy_if(scan.files_read, std::back_inserter(result.files_read),
                         [](const std::string& path) {
                           return !path.starts_with(client::installation().clang_resource_dir());
                         });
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
  if (argc != 3) {
    fail("only opkiln runs this program.");
  }
  write_file(argv[2], pack(work_or_complain(unpack<WorkerJob>(client::read_output(argv[1])))));
  // LLVM's destructors only cost time.
  std::_Exit(0);
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
