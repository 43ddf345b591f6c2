#include "daemon/extension/nvcc.hpp"

#include <filesystem>

#include "client/error.hpp"
#include "client/text.hpp"
#include "daemon/files.hpp"
#include "daemon/host/text_compile.hpp"
#include "daemon/inputs/input_watch.hpp"

namespace opkiln::daemon {
namespace {

// nvcc splits its arguments at commas, hands them to a shell, and writes paths into its output. So
// it sees each folder through a link with a plain name.
class FolderLinks {
 public:
  explicit FolderLinks(const ScratchDir& scratch) : m_scratch(scratch) {}

  std::string add(const std::string& folder) {
    m_folders.push_back(folder);
    std::filesystem::create_directory_symlink(folder, m_scratch / name(m_folders.size() - 1));
    return name(m_folders.size() - 1);
  }

  std::string with_real_folders(std::string text) const {
    for (size_t index = 0; index < m_folders.size(); ++index) {
      const std::string link = name(index) + "/";
      for (size_t at = text.find(link); at != std::string::npos;
           at = text.find(link, at + m_folders[index].size())) {
        text.replace(at, link.size() - 1, m_folders[index]);
      }
    }
    return text;
  }

 private:
  static std::string name(size_t index) { return fmt::format("opkiln-folder-{}", index); }

  const ScratchDir& m_scratch;
  Words m_folders;
};

Words include_arguments(const SourceSet& set, FolderLinks& links) {
  Words words;
  for (const Root& root : set.roots) {
    if (root.role == Root::include || root.role == Root::system) {
      append(words, {root.role == Root::include ? "-I" : "-isystem", links.add(root.path)});
    } else if (root.role == Root::quote || root.role == Root::after) {
      words.push_back(
          (root.role == Root::quote ? "-Xcompiler=-iquote," : "-Xcompiler=-idirafter,") +
          links.add(root.path));
    }
  }
  return words;
}

}  // namespace

Words compile_with_nvcc(const ExtensionJob& job, const ExtensionUnit& unit,
                        const CompilerInput& input, const ScratchDir& scratch,
                        const std::string& output) {
  FolderLinks links(scratch);
  const std::string folder = links.add(client::parent_of(unit.path()));
  const std::string& name = unit.source().place.name;
  const std::string source = unit.is_inline ? name : folder + "/" + name;
  Words arguments{"-ccbin", input.compiler.host->command.front(),
                  "-MD",    "-MF",
                  "unit.d", "-c",
                  "-o",     client::name_of(output),
                  "-x",     "cu",
                  source};
  if (unit.is_inline) {
    write_file(scratch / name, unit.source().text);
    arguments.push_back("-Xcompiler=-iquote," + folder);
  }
  if (!input.compiler.host->is_clang) {
    arguments.emplace_back("-Xcompiler=-fno-canonical-system-headers");
  }
  Command command = scratch_command(job.session, {job.tools.nvcc.value().path}, scratch,
                                    arguments + input.set.options.macro_arguments() +
                                        include_arguments(input.set, links) + input.compiler.flags);
  command.directory = scratch.path();
  command.environment["TMPDIR"] = ".";
  Outcome outcome = run(command);
  outcome.output = links.with_real_folders(outcome.output);
  check_compiled(outcome, fmt::format("compile {} of {}", name, job.plan.spec.name));

  Words read;
  for (const std::string& path : parse_depfile(read_file(scratch / "unit.d"), "")) {
    if (path != source) {
      read.push_back(path.starts_with('/') ? real_path(path) : links.with_real_folders(path));
    }
  }
  return read;
}

}  // namespace opkiln::daemon
