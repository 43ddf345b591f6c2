#include "daemon/cuda/host_compiler.hpp"

#include <algorithm>
#include <filesystem>

#include "client/error.hpp"
#include "client/text.hpp"
#include "daemon/cuda/flags.hpp"
#include "daemon/file_memo.hpp"
#include "daemon/files.hpp"
#include "daemon/process.hpp"

namespace opkiln::daemon {
namespace {

using client::rest_of_line;

std::vector<std::string> with_flags_from(const client::Environment& environment,
                                         const std::vector<std::string>& flags) {
  const auto words_of = [&](const char* name) {
    return client::split(client::variable(environment, name).value_or(""), " \t\n");
  };
  std::vector<std::string> words = words_of("NVCC_PREPEND_FLAGS");
  std::ranges::copy(flags, std::back_inserter(words));
  std::ranges::copy(words_of("NVCC_APPEND_FLAGS"), std::back_inserter(words));
  return words;
}

// In nvcc's own order of precedence, then CMake's variable.
std::string named_host_compiler(const client::Environment& environment,
                                const std::vector<std::string>& flags) {
  if (std::string name = sort_cuda_flags(flags).host_compiler; !name.empty()) {
    return name;
  }
  return client::variable(environment, "NVCC_CCBIN")
      .value_or(client::variable(environment, "CUDAHOSTCXX").value_or(""));
}

std::vector<std::string> host_compiler_names(const client::Environment& environment) {
  std::vector<std::string> names;
  if (const auto preferred = client::variable(environment, "CXX")) {
    names.push_back(*preferred);
  }
  for (const std::string family : {"g++", "clang++"}) {
    names.push_back(family);
    for (int version = 24; version >= 5; --version) {
      names.push_back(family + "-" + std::to_string(version));
    }
  }
  names.emplace_back("c++");
  return names;
}

// Empty if nvcc accepts the compiler. Only its verdict on the version is remembered; any other
// failure throws, since its cause may pass.
std::string nvcc_objection(const std::string& nvcc, const std::string& compiler,
                           const client::Environment& environment) {
  static FileMemo<std::string> memo;
  return memo.get({nvcc, compiler}, [&] {
    const Outcome trial = run({{nvcc, "-ccbin", compiler, "-E", "-x", "cu", "/dev/null", "-o",
                                "/dev/null", "-Wno-deprecated-gpu-targets"},
                               without_nvcc_flags(environment),
                               "/"});
    const std::string verdict = rest_of_line(trial.output, "-- unsupported ");
    if (trial.status != 0 && verdict.empty()) {
      client::fail("{}", trial.output.substr(0, trial.output.find('\n')));
    }
    return trial.status == 0 ? "" : "unsupported " + verdict.substr(0, verdict.find(" The nvcc"));
  });
}

}  // namespace

client::Environment without_nvcc_flags(client::Environment environment) {
  environment.erase("NVCC_PREPEND_FLAGS");
  environment.erase("NVCC_APPEND_FLAGS");
  return environment;
}

std::string choose_host_compiler(const CudaToolchain& nvcc, const client::Caller& caller,
                                 const std::vector<std::string>& flags) {
  const std::vector<std::string> all_flags = with_flags_from(caller.environment, flags);
  if (const std::string name = named_host_compiler(caller.environment, all_flags); !name.empty()) {
    const bool is_folder = std::filesystem::is_directory(real_path(name));
    std::string path = find_program(is_folder ? name + "/gcc" : name, caller);
    if (path.empty()) {
      client::fail("its host compiler is to be {}, and there is no such program", name);
    }
    return path;
  }

  const bool any_will_do = std::ranges::any_of(all_flags, [](const std::string& flag) {
    return flag.ends_with("-allow-unsupported-compiler");
  });
  std::string first_objection;
  for (const std::string& name : host_compiler_names(caller.environment)) {
    std::string path = find_program(name, caller);
    if (path.empty()) {
      continue;
    }
    std::string objection;
    try {
      objection = any_will_do ? "" : nvcc_objection(nvcc.path, path, caller.environment);
    } catch (const client::Error& error) {
      objection = error.what();
    }
    if (objection.empty()) {
      return path;
    }
    if (first_objection.empty()) {
      first_objection = fmt::format("it refuses {} ({})", path, objection);
    }
  }
  client::fail(
      "{}. Install a g++ that it accepts, or name one with NVCC_CCBIN",
      first_objection.empty() ? "it needs a C++ compiler, and PATH has none" : first_objection);
}

std::vector<std::string> nvcc_companions(const CudaPlan& plan,
                                         const client::Environment& environment) {
  static FileMemo<std::vector<std::string>> memo;
  return memo.get({plan.toolchain.path, plan.host_compiler}, [&] {
    const client::Environment plain = without_nvcc_flags(environment);
    const std::string steps =
        run({{plan.toolchain.path, "-ccbin", plan.host_compiler, "--dryrun", "-cubin", "a.cu"},
             plain,
             "/"})
            .output;
    const std::string here = rest_of_line(steps, "#$ _HERE_=");
    const std::string cicc_dir = rest_of_line(steps, "#$ CICC_PATH=");
    const std::string preprocessor =
        run({{plan.host_compiler, "-print-prog-name=cc1plus"}, plain, "/"}).output;
    return std::vector<std::string>{
        here + "/nvcc",
        here + "/ptxas",
        (cicc_dir.empty() ? here + "/../nvvm/bin" : cicc_dir) + "/cicc",
        rest_of_line(steps, "#$ NVVMIR_LIBRARY_DIR=") + "/libdevice.10.bc",
        plan.host_compiler,
        preprocessor.starts_with('/') ? rest_of_line(preprocessor, "") : ""};
  });
}

}  // namespace opkiln::daemon
