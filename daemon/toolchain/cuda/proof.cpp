#include "daemon/toolchain/cuda/proof.hpp"

#include <unistd.h>

#include <filesystem>
#include <nlohmann/json.hpp>

#include "base/file.hpp"
#include "base/file_stamps.hpp"
#include "base/process.hpp"
#include "client/protocol/folders.hpp"
#include "daemon/build/scratch_dir.hpp"
#include "daemon/toolchain/cuda/nvcc_host.hpp"
#include "daemon/toolchain/cuda/toolkits.hpp"

namespace opkiln::daemon {
namespace {

// nvcc adds math.h by itself. A newer libstdc++ than it knows tends to fail in <functional>.
constexpr std::string_view k_proof_source = R"(#include <cuda_fp16.h>
#include <functional>
__global__ void fill(__half* x) { *x = __float2half(1); }
void launch(__half* x) { fill<<<1, 1>>>(x); }
)";

struct Proof {
  std::string compiler;
  std::string failure;
  bool blames_toolkit = false;

  NLOHMANN_DEFINE_TYPE_INTRUSIVE(Proof, compiler, failure, blames_toolkit)
};

// Not by inode, which differs between the nodes and containers that share a home folder.
std::string name_after_files(const Words& paths) {
  std::string parts;
  for (const std::string& path : paths) {
    const FileStamp stamp = file_stamp(path).value_or(FileStamp{});
    parts += fmt::format("{} {} {}\n", real_path(path), stamp.size, stamp.modified_ns);
  }
  return cache::Digest::of(parts).hex().substr(0, 16);
}

// The second is for a home folder that cannot be written.
Words proof_folders(const std::string& nvcc, const client::Caller& caller) {
  const std::string name = "/proofs/v1/" + name_after_files({nvcc, "/usr/include/features.h"});
  const std::string data = client::xdg_dir(caller, "XDG_DATA_HOME", ".local/share");
  const bool is_writable =
      !data.empty() && access(client::nearest_existing(data + name).c_str(), W_OK) == 0;
  return is_writable ? Words{data + name} : Words{client::runtime_dir(caller) + name, data + name};
}

// ccache stands for several compilers, which only their names tell apart.
std::string proof_name(const std::string& compiler) {
  const bool is_wrapped = name_of(real_path(compiler)).ends_with("ccache");
  return name_after_files({compiler}) + (is_wrapped ? "-" + name_of(compiler) : "");
}

std::optional<Proof> read_proof(const std::string& path) try {
  const std::string text = head_of_file(path, 1 << 16);
  return text.empty() ? std::nullopt : std::optional(nlohmann::json::parse(text).get<Proof>());
} catch (const nlohmann::json::exception&) {
  return std::nullopt;
}

// Of the compilers that this machine has, as they are now.
std::vector<Proof> current_proofs(const std::string& nvcc, const client::Caller& caller) {
  std::map<std::string, Proof> proofs;
  for (const std::string& folder : proof_folders(nvcc, caller)) {
    for (const std::string& path : paths_in(folder)) {
      if (auto proof = read_proof(path); proof && proof_name(proof->compiler) == name_of(path)) {
        proofs.try_emplace(name_of(path), std::move(*proof));
      }
    }
  }
  return transformed(proofs, [](auto& entry) { return entry.second; });
}

Outcome build_kernel(const CudaInstall& nvcc, const std::string& compiler,
                     const client::Caller& caller) {
  const ScratchDir scratch(caller);
  write_file(scratch / "kernel.cu", k_proof_source);
  Words words{nvcc.path,          "-ccbin",    compiler, "-shared",  "-cudart=shared",
              "-Xcompiler=-fPIC", "kernel.cu", "-o",     "kernel.so"};
  // A compiler that nvcc refuses comes here only if its user insists on it.
  append(words, nvcc.version >= 11010 ? Words{"-allow-unsupported-compiler"} : Words{});
  Environment variables = without_nvcc_flags(caller.environment);
  variables["TMPDIR"] = scratch.path();
  variables["LC_ALL"] = "C";
  return run({words, variables, scratch.path(), std::chrono::minutes(10)});
}

void run_proof(const CudaInstall& nvcc, const std::string& compiler, const client::Caller& caller) {
  Proof proof{compiler};
  if (const Outcome outcome = build_kernel(nvcc, compiler, caller); outcome.status != 0) {
    const Words lines = filtered(split(outcome.output + "\nnvcc gave no reason", "\n"),
                                 [](auto& line) { return !contains(line, "warning"); });
    const auto error = std::ranges::find_if(
        lines, [](auto& line) { return contains(line, "error") || contains(line, "cannot find"); });
    proof.failure = (error == lines.end() ? lines.front() : *error).substr(0, 400);
    // A compiler or C library that is too new for nvcc shows in the system's headers.
    const bool is_in_system_header = proof.failure.starts_with('/') &&
                                     contains(proof.failure, "error") &&
                                     !proof.failure.starts_with(toolkit_home(nvcc) + "/");
    proof.blames_toolkit = !is_in_system_header && !variable(caller.environment, "NVCC_CCBIN") &&
                           !variable(caller.environment, "CUDAHOSTCXX");
  }
  const std::string folder = proof_folders(nvcc.path, caller).front();
  std::filesystem::create_directories(folder);
  PendingFile file(folder + "/" + proof_name(compiler), 0644);
  file.write(nlohmann::json(proof).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
  file.replace(false);
}

}  // namespace

std::optional<std::string> proof_failure(const std::string& nvcc, const std::string& compiler,
                                         const client::Caller& caller) {
  for (const std::string& folder : proof_folders(nvcc, caller)) {
    if (const auto proof = read_proof(folder + "/" + proof_name(compiler))) {
      return proof->failure;
    }
  }
  return std::nullopt;
}

std::string toolkit_proof_failure(const std::string& nvcc, const client::Caller& caller) {
  const std::vector<Proof> proofs = current_proofs(nvcc, caller);
  const bool is_at_fault = !proofs.empty() && std::ranges::all_of(proofs, &Proof::blames_toolkit);
  return is_at_fault ? proofs.front().failure : "";
}

void prove(const CudaInstall& nvcc, const client::Caller& caller) {
  while (true) {
    std::string compiler;
    try {
      compiler = choose_host_compiler(nvcc, caller, {});
    } catch (const Error&) {
      return;  // None is left.
    }
    if (proof_failure(nvcc.path, compiler, caller)) {
      return;
    }
    run_proof(nvcc, compiler, caller);
    if (!proof_failure(nvcc.path, compiler, caller)) {
      fail("cannot read back {}. Check that disk.", proof_folders(nvcc.path, caller).front());
    }
  }
}

void retry_failed_proofs(const CudaInstall& nvcc, const client::Caller& caller) {
  for (const Proof& proof : current_proofs(nvcc.path, caller)) {
    if (!proof.failure.empty()) {
      run_proof(nvcc, proof.compiler, caller);
    }
  }
}

}  // namespace opkiln::daemon
