// What a client asks of the daemon, and the replies. These calls start it if need be, survive its
// death, work from any thread and after fork, and throw Error.
#pragma once

#include "base/descriptor.hpp"
#include "client/protocol/caller.hpp"
#include "client/protocol/signature.hpp"

namespace opkiln::client {

struct OpSpec {
  // A built-in's name, or the path of a source file or of a folder with op.toml. With `source`,
  // it is the name that the text gets, and its ending selects the language.
  std::string op;
  std::optional<std::string> source;
  std::map<std::string, std::string> defines;
  Words include_dirs;
  Words flags;

  OPKILN_FIELDS(op, source, defines, include_dirs, flags)
};

// A torch extension, as torch.utils.cpp_extension would build it, but with no need of Python. Paths
// are absolute, and an empty string means none. Prewarm lists use the names of these fields.
struct ExtensionSpec {
  std::string name;
  std::string directory;  // Where relative paths in flags start. It need not exist.
  Words sources;
  std::map<std::string, std::string> texts;  // Those of `sources` that are no files, by path.

  // torch's flags and the user's, a word each, without the folders that are named below.
  Words cflags;
  Words cuda_cflags;  // With the GPU architectures. Empty without CUDA.
  Words ldflags;      // Without -shared, the result is a program.

  std::string torch_dir;  // The package's folder.
  Words torch_includes;   // Relative to it.
  std::string python_include;
  std::string python_abi;  // ".cpython-311-x86_64-linux-gnu.so"
  std::string cuda_home;   // With neither this nor `nvcc`, the nearest nvcc is taken.
  std::string nvcc;

  OPKILN_FIELDS(name, directory, sources, texts, cflags, cuda_cflags, ldflags, torch_dir,
                torch_includes, python_include, python_abi, cuda_home, nvcc)
};

struct GpuTarget {
  int capability = 0;  // 90 for 9.0, 121 for 12.1.
  int driver = 0;      // From cuDriverGetVersion: 12040 for CUDA 12.4.

  OPKILN_FIELDS(capability, driver)
};

struct KernelsSpec {
  std::string device_sources;
  Words kernels;  // Normalised instantiations. An empty name stands for all that are no templates.
  GpuTarget gpu;

  OPKILN_FIELDS(device_sources, kernels, gpu)
};

struct CompileSpec {
  // As a build gave it to the launcher, but with the real compiler's whole path, or with only its
  // name if it is absent.
  Words command;
  std::string run;  // Each fix of flags is reported once for each value of this.

  OPKILN_FIELDS(command, run)
};

// What the compiler did or would have done, for the launcher to replay.
struct CompileReply {
  Words run_instead;            // If set, the launcher becomes this command.
  bool has_nvcc_flags = false;  // It holds those of NVCC_PREPEND_FLAGS and NVCC_APPEND_FLAGS.
  int status = 0;
  std::string printed;   // For stdout.
  std::string messages;  // For stderr.
  std::map<std::string, std::string> files;
  std::map<std::string, std::string> copies;  // Large ones, to the store's files to copy them from.

  OPKILN_FIELDS(run_instead, has_nvcc_flags, status, printed, messages, files, copies)
};

using NamedFiles = std::map<std::string, std::string>;

// Files that another compiler, such as Triton, makes in the caller's process under its own key.
struct FilesSpec {
  std::string kind;  // "triton", "inductor graph", ...
  std::string name;  // This and the next are only for showing.
  std::string target;
  std::string toolchain;
  Words key;
  NamedFiles named_key;      // In its place: parts by name, so that a miss can say which differs.
  bool is_native = false;    // They suit only this CPU and C library.
  bool takes_lock = false;   // On a miss, others who ask wait for this caller to make them.
  bool is_withheld = false;  // They hold the user's text or data, so they stay on this machine.
  std::string known;         // The digest of a copy that the caller has.
  NamedFiles files;
  std::uint64_t compile_ms = 0;

  OPKILN_FIELDS(kind, name, target, toolchain, key, named_key, is_native, takes_lock, is_withheld,
                known, files, compile_ms)
};

struct FoundFiles {
  std::string digest;  // Empty for a miss.
  NamedFiles files;    // Left out if the caller has them.

  OPKILN_FIELDS(digest, files)
};

struct ReplyOptions {
  bool in_memory = false;      // For a caller that could not use the file that it was given.
  bool with_warnings = false;  // Show the compiler's even on a hit.
  Words refused;               // The digests of files that it was served, and could not load.

  OPKILN_FIELDS(in_memory, with_warnings, refused)
};

// A shared object or a program. Its file may be evicted at any time, which harms nobody who has
// opened it. Where the store cannot hold a file, it comes as bytes.
struct ServedFile {
  std::string digest;  // Empty if there is none at all.
  std::string path;
  std::string bytes;
  bool is_foreign = false;  // Another machine built it, so another may load where this does not.

  OPKILN_FIELDS(digest, path, bytes, is_foreign)
};

struct LoadedOp {
  std::string name;
  ServedFile library;
  Functions functions;         // Host functions, kernels, kernel templates and variables.
  std::string device_sources;  // Opaque. Every later kernel is built from exactly this.

  OPKILN_FIELDS(name, library, functions, device_sources)
};

struct LoadedKernels {
  std::string image;  // A cubin, or PTX with its final NUL, for cuModuleLoadData.
  Functions kernels;  // Those that were asked for, perhaps more, and the op's variables.

  OPKILN_FIELDS(image, kernels)
};

// The language that a request is made from.
struct Requester {
  // Called about ten times a second while a reply is awaited. True ends the wait, with
  // ErrorKind::interrupted. May be empty.
  std::function<bool()> interrupted;
  std::function<Caller()> describe = describe_caller;
  bool reports_waiting = true;
  bool awaits_uploads_at_exit = true;
};

LoadedOp request_op(const OpSpec& spec, ReplyOptions options, const Requester& requester);
LoadedKernels request_kernels(const KernelsSpec& spec, const Requester& requester);
ServedFile request_extension(const ExtensionSpec& spec, ReplyOptions options,
                             const Requester& requester);
CompileReply request_compile(const CompileSpec& spec, const Requester& requester);

// The build lock, if the caller takes one, ends when `build_lock` is closed.
FoundFiles find_files(const FilesSpec& spec, Descriptor& build_lock, const Requester& requester);
FoundFiles keep_files(const FilesSpec& spec, const Requester& requester);
std::string files_folder(const Requester& requester);

}  // namespace opkiln::client
