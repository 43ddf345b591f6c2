#include "daemon/toolchain/cuda/nvcc_host.hpp"

#include <algorithm>
#include <filesystem>

#include "base/error.hpp"
#include "base/file.hpp"
#include "base/file_stamps.hpp"
#include "base/process.hpp"
#include "base/text.hpp"
#include "client/protocol/arch.hpp"
#include "daemon/toolchain/cuda/locations.hpp"
#include "daemon/toolchain/cuda/proof.hpp"
#include "daemon/toolchain/flags.hpp"

namespace opkiln::daemon {
namespace {

// In nvcc's own order of precedence, then CMake's variable.
std::string named_host_compiler(const Environment& environment, const Words& flags) {
  if (std::string name = value_of(parse_flags(flags, Dialect::nvcc), "-ccbin"); !name.empty()) {
    return name;
  }
  return variable(environment, "NVCC_CCBIN")
      .value_or(variable(environment, "CUDAHOSTCXX").value_or(""));
}

Words host_compiler_names(const client::Caller& caller) {
  Words names;
  if (const auto preferred = variable(caller.environment, "CXX")) {
    names.push_back(*preferred);
  }
  for (const std::string family : {"g++", "clang++"}) {
    names.push_back(family);
    for (int version = 24; version >= 5; --version) {
      names.push_back(family + "-" + std::to_string(version));
    }
  }
  names.emplace_back("c++");
  for (const std::string& root : installed_tools(caller, "gxx-")) {
    names.push_back(root + "/bin/g++");
  }
  return names;
}

}  // namespace

std::string host_compiler_refusal(const std::string& nvcc, const std::string& compiler,
                                  const Environment& environment) {
  static FileMemo<std::string> memo;
  return memo.of_files({nvcc, compiler}, [&] {
    const Outcome trial = run({{nvcc, "-ccbin", compiler, "-E", "-x", "cu", "/dev/null", "-o",
                                "/dev/null", "-Wno-deprecated-gpu-targets"},
                               without_nvcc_flags(environment),
                               "/"});
    const std::string limit = rest_of_line(trial.output, "-- unsupported ");
    if (trial.status != 0 && limit.empty()) {
      fail("{}", trial.output.substr(0, trial.output.find('\n')));
    }
    return trial.status == 0 ? "" : "unsupported " + limit.substr(0, limit.find(" The nvcc"));
  });
}

Words with_nvcc_flags(const Environment& environment, const Words& flags) {
  const auto words_in = [&](const char* name) {
    return split_outside_quotes(variable(environment, name).value_or(""), " ");
  };
  return words_in("NVCC_PREPEND_FLAGS") + flags + words_in("NVCC_APPEND_FLAGS");
}

Environment without_nvcc_flags(Environment environment) {
  environment.erase("NVCC_PREPEND_FLAGS");
  environment.erase("NVCC_APPEND_FLAGS");
  return environment;
}

std::string choose_host_compiler(const CudaInstall& nvcc, const client::Caller& caller,
                                 const Words& flags) {
  const Words all_flags = with_nvcc_flags(caller.environment, flags);
  if (const std::string name = named_host_compiler(caller.environment, all_flags); !name.empty()) {
    const bool is_folder = std::filesystem::is_directory(real_path(name));
    std::string path = caller.program(is_folder ? name + "/gcc" : name);
    if (path.empty()) {
      fail("its host compiler is to be {}, and there is no such program", name);
    }
    return path;
  }

  const bool any_will_do = std::ranges::any_of(all_flags, [](const std::string& flag) {
    return flag.ends_with("-allow-unsupported-compiler");
  });
  std::string first_refusal;
  for (const std::string& name : host_compiler_names(caller)) {
    std::string path = caller.program(name);
    if (path.empty()) {
      continue;
    }
    std::string refusal;
    try {
      refusal = any_will_do ? "" : host_compiler_refusal(nvcc.path, path, caller.environment);
    } catch (const Error& error) {
      refusal = error.what();
    }
    refusal = refusal.empty() ? proof_failure(nvcc.path, path, caller).value_or("") : refusal;
    if (refusal.empty()) {
      return path;
    }
    if (first_refusal.empty()) {
      first_refusal = fmt::format("it does not support {} ({})", path, refusal);
    }
  }
  fail(
      "{}. Install a g++ that it accepts with `opkiln toolkit install --cuda {}`, or name one with "
      "NVCC_CCBIN",
      first_refusal.empty() ? "it needs a C++ compiler, and PATH has none" : first_refusal,
      cuda_version_name(nvcc.version));
}

Words nvcc_companions(const CudaPlan& plan, const Environment& environment) {
  static FileMemo<Words> memo;
  return memo.of_files({plan.toolchain.path, plan.host_compiler}, [&] {
    const Environment plain = without_nvcc_flags(environment);
    const std::string commands =
        run({{plan.toolchain.path, "-ccbin", plan.host_compiler, "--dryrun", "-cubin", "a.cu"},
             plain,
             "/"})
            .output;
    const std::string here = rest_of_line(commands, "#$ _HERE_=");
    const std::string cicc_dir = rest_of_line(commands, "#$ CICC_PATH=");
    const std::string preprocessor =
        run({{plan.host_compiler, "-print-prog-name=cc1plus"}, plain, "/"}).output;
    return Words{here + "/nvcc",
                 here + "/ptxas",
                 (cicc_dir.empty() ? here + "/../nvvm/bin" : cicc_dir) + "/cicc",
                 rest_of_line(commands, "#$ NVVMIR_LIBRARY_DIR=") + "/libdevice.10.bc",
                 plan.host_compiler,
                 preprocessor.starts_with('/') ? rest_of_line(preprocessor, "") : ""};
  });
}

}  // namespace opkiln::daemon
