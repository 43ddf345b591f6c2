#include "daemon/recipes/merge/passes.hpp"

#include "base/file.hpp"
#include "client/protocol/launchers.hpp"
#include "client/protocol/limits.hpp"
#include "daemon/build/scratch_dir.hpp"
#include "daemon/compile/tuned_malloc.hpp"

namespace opkiln::daemon {
namespace {

// nvcc hands the line to a shell, whose work must be no more than split_words does.
Words words_of_step(std::string line) {
  const Words words = split_words(line);
  replace_all(line, "\\\"", "");
  if (line.find_first_of("\\$`;&|*?~#") != line.npos) {
    fail<Unmergeable>("its preprocessor's command has signs that a shell would interpret");
  }
  return words;
}

class PassSplitter {
 public:
  PassSplitter(const std::string& directory, const std::string& root, HeaderTexts& known,
               size_t index)
      : m_directory(directory), m_root(root), m_known(known), m_index(index) {}

  Pass split(std::string_view text) {
    for (size_t at = 0; at < text.size();) {
      const size_t end = std::min(text.find('\n', at), text.size());
      const std::string_view line = text.substr(at, end - at);
      if (const auto marker = line.starts_with("# ") ? read_line_marker(line) : std::nullopt) {
        follow(*marker, text, at, end);
      } else if (m_outside_depth == 0 && line.starts_with("#include")) {
        m_include = line.substr(0, line.find(" /* clang"));
      }
      at = end + 1;
    }
    m_pass.parts.push_back({std::string(text.substr(m_own_start))});
    return std::move(m_pass);
  }

 private:
  void follow(const LineMarker& marker, std::string_view text, size_t at, size_t end) {
    if (marker.enters) {
      m_pass.headers.emplace_back(marker.file);
    }
    if (m_outside_depth > 0) {
      m_outside_depth += marker.enters ? 1 : marker.returns ? -1 : 0;
      if (m_outside_depth == 0) {
        m_pass.parts.back().included =
            m_known.read(text.substr(m_outside_start, at - m_outside_start), m_index);
        m_own_start = at;
      }
    } else if (marker.enters && !enters_own_file(marker.file)) {
      if (m_include.starts_with("#include_next")) {
        fail<Unmergeable>("it has {}", m_include);
      }
      m_pass.parts.push_back({std::string(text.substr(m_own_start, at - m_own_start)),
                              std::string(std::exchange(m_include, {}))});
      m_outside_depth = 1;
      m_outside_start = end;
    }
  }

  // What no line of the source includes comes from the command, which the merged file has too.
  bool enters_own_file(std::string_view spelled) const {
    if (contains(spelled, "\\")) {
      fail<Unmergeable>("it reads {}, whose name is escaped", spelled);
    }
    const std::string path = real_path(absolute(spelled, m_directory));
    return !m_include.empty() && path.starts_with(m_root + "/") &&
           !contains(path.substr(m_root.size()), "/site-packages/");
  }

  const std::string& m_directory;
  const std::string& m_root;
  HeaderTexts& m_known;
  size_t m_index;
  Pass m_pass;
  std::string_view m_include;
  int m_outside_depth = 0;
  size_t m_own_start = 0;
  size_t m_outside_start = 0;
};

}  // namespace

std::vector<Pass> preprocess_passes(const Session& session, const Words& command,
                                    const std::string& root, HeaderTexts& known) {
  const ScratchDir scratch(session.caller);
  Command step{.arguments = command + Words{"--dryrun", "-o", scratch / "unused.o"},
               .environment = with_tuned_malloc(session.caller.environment),
               .directory = session.caller.directory};
  step.environment[client::k_inside_variable] = "1";
  step.environment["TMPDIR"] = scratch.path();
  const Outcome plan = session.run(step);
  std::vector<Pass> passes;
  for (const std::string& line : split(plan.status == 0 ? plan.output : "", "\n")) {
    if (line.starts_with("#$ PATH=")) {
      step.environment["PATH"] = line.substr(8);
    }
    if (!line.starts_with("#$ ") || !contains(line, " -E ")) {
      continue;
    }
    step.arguments = words_of_step(line.substr(3)) + Words{"-dI", "-w"};
    const std::string output = step.arguments.end()[-3];
    if (!output.starts_with(scratch.path()) || !output.ends_with(".ii") ||
        session.run(step).status != 0) {
      fail<Unmergeable>("it cannot be preprocessed");
    }
    passes.push_back(PassSplitter(step.directory, root, known, passes.size())
                         .split(client::read_output(output)));
    passes.back().arch = rest_of_line(join(step.arguments, "\n"), "\n-D__CUDA_ARCH__=");
  }
  std::set<std::string> archs;
  std::ranges::transform(passes, std::inserter(archs, archs.end()), &Pass::arch);
  if (archs.size() != passes.size() || archs.size() < 2 || !archs.contains("")) {
    fail<Unmergeable>("__CUDA_ARCH__ does not tell nvcc's passes apart");
  }
  return passes;
}

}  // namespace opkiln::daemon
