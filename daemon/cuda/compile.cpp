#include "daemon/cuda/compile.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <filesystem>

#include "client/error.hpp"
#include "client/installation.hpp"
#include "client/text.hpp"
#include "daemon/cuda/discovery.hpp"
#include "daemon/cuda/flags.hpp"
#include "daemon/files.hpp"
#include "daemon/inputs/input_watch.hpp"
#include "daemon/process.hpp"
#include "daemon/words.hpp"

namespace opkiln::daemon {
namespace {

constexpr std::string_view k_unit = "opkiln_unit";
constexpr const char* k_depfile = "opkiln_unit.d";
constexpr std::string_view k_address_prefix = "opkiln_kernel_address_";

bool makes_ptx(const CudaPlan& plan) { return plan.target.starts_with("compute_"); }

std::string image_name(const CudaPlan& plan) {
  return fmt::format("{}.{}", k_unit, makes_ptx(plan) ? "ptx" : "cubin");
}

Words shared_options(const CudaPlan& plan, const CudaJob& job, const CudaFlags& flags) {
  const char* newest = plan.toolchain.version >= 11000 ? "c++17" : "c++14";
  Words options{"-arch=" + plan.target,
                "-std=" + (flags.standard.empty() ? newest : flags.standard)};
  // nvcc hands its arguments to a shell and splits them at commas, so folders get plain names.
  for (const std::string& folder : job.include_dirs) {
    const std::string link = fmt::format("opkiln_include_{}", options.size());
    std::filesystem::create_directory_symlink(folder, job.directory + "/" + link);
    options.push_back("-I" + link);
  }
  return options;
}

// Says what to do about a header that the compiler's own message only calls missing.
std::string advice_on(const CudaToolchain& toolchain, const std::string& log) {
  if (log.find("device-side kernel launch") != std::string::npos) {
    return "\nA .cu file holds device code only. Launch its kernels from Python, or with "
           "Context::launch from a .cpp file of the same op.";
  }
  if (log.find("_t\" is undefined") != std::string::npos) {
    return "\nFor int64_t and its like, #include <stdint.h>.";
  }
  const bool lacks_header = log.find("open source file") != std::string::npos;
  if (toolchain.compiler != CudaCompiler::nvrtc || !lacks_header) {
    return "";
  }
  const int major = toolchain.version / 1000;
  const std::string ending =
      fmt::format("{}=={}.{}.*", major < 13 ? fmt::format("-cu{}", major) : "", major,
                  toolchain.version % 1000 / 10);
  const std::string from =
      major < 11
          ? "install NVIDIA's toolkit"
          : fmt::format("pip install 'nvidia-cuda-runtime{0}' 'nvidia-cuda-cccl{0}'", ending);
  return fmt::format(
      "\nIf that is one of CUDA's headers, it must be of the compiler's version: {}. The C++ "
      "standard library needs nvcc, which is tried by itself if it is installed and OPKILN_NVRTC "
      "is not set.",
      from);
}

void run_compiler(const CudaPlan& plan, const CudaJob& job, const Words& arguments,
                  const client::Environment& environment) {
  Outcome outcome = run({arguments, environment, job.directory, job.timeout});
  if (outcome.status != 0) {
    outcome.output.erase(outcome.output.find_last_not_of('\n') + 1);
    const std::string message =
        fmt::format("{} failed to compile for {}:\n{}{}", plan.toolchain.label(), plan.target,
                    outcome.output, advice_on(plan.toolchain, outcome.output));
    const auto starts_log = [&](const std::string& folder) {
      return outcome.output.starts_with(folder);
    };
    if (plan.toolchain.compiler == CudaCompiler::nvrtc &&
        (outcome.output.find("open source file") != std::string::npos ||
         std::ranges::any_of(plan.toolchain.include_dirs, starts_log))) {
      throw NeedsNvcc(message);
    }
    client::fail("{}", message);
  }
}

// Returns the kernels' symbols.
Words run_nvrtc(const CudaPlan& plan, const CudaJob& job) {
  const CudaToolchain& nvrtc = plan.toolchain;
  const CudaFlags flags = sort_cuda_flags(job.flags);
  Words arguments{client::installation().nvrtc_runner(),
                  "compile",
                  nvrtc.path,
                  nvrtc.builtins,
                  job.source,
                  image_name(plan)};
  append(arguments, job.kernels);
  // All that NVRTC sees is device code, so a function needs no __device__.
  append(arguments, {"--", "-default-device"});
  if (nvrtc.version >= 12090) {
    arguments.emplace_back("--no-cache");  // Its cache would load the driver and call cuInit.
  }
  append(arguments, shared_options(plan, job, flags));
  append(arguments, flags.macros);
  for (const std::string& header : job.forced_includes) {
    arguments.push_back("--pre-include=" + header);
  }
  for (const std::string& flag : flags.for_nvrtc) {
    if (!makes_ptx(plan) || !flag.starts_with("--ptxas-options")) {
      arguments.push_back(flag);
    }
  }
  arguments.push_back("-I" + nvrtc_libc_dir());
  for (const std::string& folder : nvrtc.include_dirs) {
    arguments.push_back("-I" + folder);
  }
  run_compiler(plan, job, arguments, nvrtc_environment(nvrtc.path));

  return client::split(read_file(job.directory + "/" + image_name(plan) + ".symbols"), "\n");
}

// Macros go in the file because nvcc splits a -D at commas and hands it to a shell. Taking a
// kernel's address instantiates it, and leaves its symbol where the PTX shows it.
std::string nvcc_unit(const CudaJob& job, const Words& macros) {
  std::string text;
  for (std::string macro : macros) {
    const std::size_t equals = macro.find('=');
    text += fmt::format("#undef {}\n", macro.substr(2, macro.find_first_of("=(") - 2));
    if (macro[1] == 'D') {
      macro = equals == std::string::npos ? macro + " 1" : macro.replace(equals, 1, " ");
      text += fmt::format("#define {}\n", macro.substr(2));
    }
  }
  for (const std::string& header : job.forced_includes) {
    text += fmt::format("#include \"{}\"\n", header);
  }
  text += fmt::format("#include \"{}\"\n", job.source);
  for (std::size_t index = 0; index < job.kernels.size(); ++index) {
    text +=
        fmt::format("__device__ auto {}{} = &{};\n", k_address_prefix, index, job.kernels[index]);
  }
  return text;
}

Words run_nvcc(const CudaPlan& plan, const CudaJob& job) {
  const CudaFlags flags = sort_cuda_flags(job.flags);
  const std::string unit = fmt::format("{}.cu", k_unit);
  write_file(job.directory + "/" + unit, nvcc_unit(job, flags.macros));

  Words arguments{plan.toolchain.path, "-ccbin", plan.host_compiler, "--keep", unit};
  append(arguments, {makes_ptx(plan) ? "-ptx" : "-cubin", "-o", image_name(plan)});
  append(arguments, shared_options(plan, job, flags));
  append(arguments, {"-MD", "-MF", k_depfile});
  append(arguments, flags.for_nvcc);
  client::Environment environment = job.environment;
  environment["TMPDIR"] = ".";
  run_compiler(plan, job, arguments, environment);

  const std::string ptx = read_file(fmt::format("{}/{}.ptx", job.directory, k_unit));
  Words symbols;
  for (const std::string& kernel : job.kernels) {
    const std::string start = fmt::format("{}{} = ", k_address_prefix, symbols.size());
    const std::size_t found = ptx.find(start);
    if (found == std::string::npos) {
      client::fail("{} built no kernel named {}", plan.toolchain.label(), kernel);
    }
    const std::size_t first = found + start.size();
    symbols.push_back(ptx.substr(first, ptx.find(';', first) - first));
  }
  return symbols;
}

// Line tables hold each file's time, which would make every build differ.
void reset_times(const std::string& folder) {
  const std::array<timespec, 2> long_ago{{{1, 0}, {1, 0}}};
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
    utimensat(AT_FDCWD, entry.path().c_str(), long_ago.data(), AT_SYMLINK_NOFOLLOW);
  }
}

// They also name the working directory. A relative path of the same length moves no offset.
void blank_folder(std::string& image, const std::string& folder) {
  const std::string here = "." + std::string(folder.size() - 1, '/');
  for (std::size_t at = image.find(folder); at != std::string::npos; at = image.find(folder, at)) {
    image.replace(at, folder.size(), here);
  }
}

}  // namespace

CudaImage compile_cuda(const CudaPlan& plan, const CudaJob& job) {
  reset_times(job.directory);
  CudaImage image;
  image.symbols =
      plan.toolchain.compiler == CudaCompiler::nvrtc ? run_nvrtc(plan, job) : run_nvcc(plan, job);
  image.bytes = read_file(job.directory + "/" + image_name(plan));
  if (plan.toolchain.compiler == CudaCompiler::nvcc) {
    image.files_read = parse_depfile(read_file(job.directory + "/" + k_depfile), job.directory);
  }
  const bool is_image = makes_ptx(plan) ? image.bytes.find(".target") != std::string::npos
                                        : image.bytes.starts_with("\177ELF");
  if (!is_image || image.symbols.size() != job.kernels.size()) {
    client::fail(
        "{} made no loadable image for {}. Remove any flag that changes its kind of output.",
        plan.toolchain.label(), plan.target);
  }
  blank_folder(image.bytes, real_path(job.directory));
  if (makes_ptx(plan) && image.bytes.back() != '\0') {
    image.bytes.push_back('\0');
  }
  return image;
}

}  // namespace opkiln::daemon
