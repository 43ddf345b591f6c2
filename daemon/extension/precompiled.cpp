#include "daemon/extension/precompiled.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <set>

#include "cache/local/folder.hpp"
#include "client/error.hpp"
#include "client/text.hpp"
#include "daemon/files.hpp"
#include "daemon/host/text_compile.hpp"
#include "daemon/inputs/input_watch.hpp"

namespace opkiln::daemon {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view k_heavy_headers[] = {"torch/extension.h", "torch/torch.h", "torch/all.h",
                                                "torch/script.h"};
constexpr std::uint64_t k_precompiled_bytes = std::uint64_t{800} << 20;  // About, from g++.

// Steps over blanks and comments, up to anything that a spliced line could have altered.
void skip_comments(std::string_view& text) {
  while (true) {
    text.remove_prefix(std::min(text.size(), text.find_first_not_of(" \t\r\n")));
    const std::string_view closer = text.starts_with("/*") ? "*/" : "\n";
    const size_t end = text.find(closer, 2);
    if ((!text.starts_with("/*") && !text.starts_with("//")) || end == text.npos) {
      return;
    }
    const std::string_view comment = text.substr(0, end + closer.size());
    for (size_t at = comment.find('\\'); at != text.npos; at = comment.find('\\', at + 1)) {
      if (comment[comment.find_first_not_of(" \t\r", at + 1)] == '\n') {
        return;
      }
    }
    text.remove_prefix(comment.size());
  }
}

// The header that a source starts with, if it is one of torch's heavy ones. Only the C++ library's
// may come before it, which mean the same in any order. They are added to `before`.
std::string leading_torch_header(std::string_view text, Words& before) {
  constexpr std::string_view k_include = "#include <";
  text = without_byte_order_mark(text);
  while (skip_comments(text), text.starts_with(k_include)) {
    text.remove_prefix(k_include.size());
    const std::string_view name = text.substr(0, text.find('>'));
    if (std::ranges::count(k_heavy_headers, name) > 0) {
      return std::string(name);
    }
    if (name.find_first_not_of("abcdefghijklmnopqrstuvwxyz_") != name.npos) {
      break;
    }
    before.emplace_back(name);
    text.remove_prefix(std::min(text.size(), name.size() + 1));
  }
  return "";
}

bool is_among(const Roots& roots, const Root& root) {
  return std::ranges::any_of(
      roots, [&](const Root& other) { return other.path == root.path && other.role == root.role; });
}

bool any_exists(const Roots& roots, const std::string& name) {
  return std::ranges::any_of(
      roots, [&](const Root& root) { return access((root.prefix() + name).c_str(), F_OK) == 0; });
}

// Whether `roots` hold something by a name that was looked for without them.
bool would_shadow(const Roots& roots, const cache::Record& record) {
  std::set<std::string> absent_folders;
  return std::ranges::any_of(decode_inputs(record.inputs), [&](const Input& input) {
    const std::string folder = input.place.name.substr(0, input.place.name.find('/'));
    if (input.place.root == Place::k_absolute || absent_folders.contains(folder)) {
      return false;
    }
    if (!any_exists(roots, folder)) {
      absent_folders.insert(folder);
    }
    return any_exists(roots, input.place.name);
  });
}

std::string precompiled_dir(const std::string& store) { return store + "/pch"; }

// Names are never used twice, so a file of the right name and size is the one that was built.
std::string describe_file(const std::string& path) {
  return fmt::format("{}\n{}", client::name_of(path), file_stamp(path).value_or(FileStamp{}).size);
}

std::string file_of(const cache::Record& record, const std::string& folder) {
  return folder + "/" + record.signatures.substr(0, record.signatures.find('\n'));
}

Built precompile(const ExtensionJob& job, const CompilerInput& input, const std::string& folder) {
  const ScratchDir scratch(job.session.caller);
  const std::string output = folder + "/" + client::name_of(scratch.path()) + ".gch";
  const client::Settings& settings = job.session.settings;
  trim_precompiled(settings.cache_dir, settings.max_size / 2 - k_precompiled_bytes);
  Words arguments = input.compiler.flags + input.set.preprocessor_arguments();
  if (input.compiler.host->is_clang) {
    append(arguments, {"-Xclang", "-fno-pch-timestamp"});
  }
  const InputWatch watch({}, input.set.sources);
  const Words read = compile_text(job.session, *input.compiler.host,
                                  {.action = "precompile torch's headers",
                                   .path = "/torch.h",
                                   .text = input.set.sources.front().text,
                                   .language = "c++-header",
                                   .arguments = arguments,
                                   .output = output},
                                  scratch);
  const TrackedInputs tracked = watch.finish(input.set.roots, read);
  return {.record = {.fingerprint = input.compiler.fingerprint,
                     .toolchain = input.compiler.label,
                     .signatures = describe_file(output),
                     .inputs = encode_inputs(tracked.inputs)},
          .artifact = client::join(read, "\n"),
          .unrepeatable = tracked.unrepeatable};
}

// CUDA's folders count as the extension's own, so that those with and without it share a header.
ExtensionCompiler without_cuda(const ExtensionJob& job) {
  ExtensionCompiler compiler = job.tools.cxx;
  std::erase_if(compiler.roots, [&](const Root& root) {
    return root.role != Root::toolchain && root.path != job.plan.spec.python_include;
  });
  compiler.fingerprint = compiler.host->fingerprint;
  return compiler;
}

cache::Entry obtain_precompiled(const ExtensionJob& job, const CompilerInput& input) {
  cache::require_private(job.session.settings.cache_dir);
  const std::string folder = precompiled_dir(job.session.settings.cache_dir);
  cache::make_private_folder(folder);
  Need need = input.need(job, "pch");
  need.op = "torch";
  need.key.add_content("folders", cache::Digest::of(input.set.folders()));
  need.judge = [&, judge = need.judge](const cache::Record& record) {
    const std::string path = file_of(record, folder);
    return file_stamp(path) && describe_file(path) == record.signatures
               ? judge(record)
               : Verdict::other_headers("its file is gone");
  };
  need.build = [&] { return precompile(job, input, folder); };
  return job.builder.obtain(job.session, need).entry;
}

}  // namespace

// It is built without the extension's name and folders, and so serves other extensions. A compiler
// refuses it if a header has so much as mentioned that name's macro.
std::optional<PrecompiledHeader> PrecompiledHeader::obtain(const ExtensionJob& job,
                                                           const ExtensionUnit& unit) try {
  Words included;
  const std::string header = leading_torch_header(unit.source().text, included);
  // A prewarmed store is often part of an image, where it would be dead weight.
  if (job.session.purpose == Purpose::prewarm || header.empty() || unit.is_cuda ||
      !unit.set.options.forced_includes.empty() ||
      job.session.settings.max_size / 2 < k_precompiled_bytes) {
    return std::nullopt;
  }
  PrecompiledHeader result;
  result.m_text = fmt::format("#include <{}>\n", header);
  SourceSet set{.sources = {{{.name = header}, result.m_text}},
                .roots = job.plan.torch_roots,
                .options = unit.set.options};
  std::erase_if(set.options.defines, [](const std::string& define) {
    return define.starts_with("-DTORCH_EXTENSION_NAME=");
  });
  const ExtensionCompiler compiler = without_cuda(job);
  const CompilerInput input(set, compiler);

  Roots others = CompilerInput(unit.set, job.tools.cxx).set.roots;
  std::erase_if(others, [&](const Root& root) {
    return root.role == Root::source || is_among(input.set.roots, root);
  });
  included.push_back(header);
  if (std::ranges::any_of(included, [&](auto& name) { return any_exists(others, name); })) {
    return std::nullopt;
  }
  result.m_entry = obtain_precompiled(job, input);
  if (would_shadow(others, *result.m_entry.record)) {
    return std::nullopt;
  }
  result.m_roots = input.set.roots;
  result.m_path = file_of(*result.m_entry.record, precompiled_dir(job.session.settings.cache_dir));
  utimensat(AT_FDCWD, result.m_path.c_str(), nullptr, 0);
  return result;
} catch (const std::runtime_error&) {
  // A fault of the flags or the headers shows again when the unit is compiled.
  return std::nullopt;
}

Words PrecompiledHeader::arguments(const ScratchDir& scratch) const {
  const std::string header = scratch / "torch.h";
  write_file(header, m_text);
  fs::create_symlink(m_path, header + ".gch");
  return {"-include", header};
}

Words PrecompiledHeader::files_read() const { return client::split(m_entry.artifact, "\n"); }

void PrecompiledHeader::discard() const { unlink(m_path.c_str()); }

void trim_precompiled(const std::string& store, std::uint64_t most_bytes) {
  std::vector<std::pair<FileStamp, std::string>> files;
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::directory_iterator(precompiled_dir(store), absent)) {
    files.emplace_back(file_stamp(entry.path()).value_or(FileStamp{}), entry.path());
  }
  std::ranges::sort(files, std::greater(), [](auto& file) { return file.first.modified_ns; });
  std::uint64_t bytes = 0;
  for (const auto& [stamp, path] : files) {
    bytes += stamp.size;
    if (bytes > most_bytes) {
      unlink(path.c_str());
    }
  }
}

}  // namespace opkiln::daemon
