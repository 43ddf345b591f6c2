#include "daemon/executors/unpacked_job.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <filesystem>

namespace opkiln::daemon {
namespace {

// What may stand before a path in a word of a command, if that path names an input.
constexpr std::array k_path_prefixes{"",
                                     "-I",
                                     "-I=",
                                     "-isystem",
                                     "-isystem=",
                                     "-iquote",
                                     "-idirafter",
                                     "-include",
                                     "-include=",
                                     "--include-path=",
                                     "--system-include=",
                                     "--pre-include="};

}  // namespace

UnpackedJob::UnpackedJob(const RemoteJob& job, std::string folder)
    : m_job(job), m_folder(std::move(folder)) {
  const auto inside = [&](const std::string& path) {
    std::string here = m_folder + path.substr(job.base.size());
    if (!std::filesystem::path(here + "/")
             .lexically_normal()
             .string()
             .starts_with(m_folder + "/")) {
      fail("{} leads above the top folder", path);
    }
    return here;
  };
  for (const std::string& path : job.folders) {
    std::filesystem::create_directories(inside(path));
  }
  // An image's line tables hold these times.
  const std::array<timespec, 2> long_ago{{{1, 0}, {1, 0}}};
  for (const auto& [path, text] : job.files) {
    write_file(inside(path), text);
    if (!job.base.empty()) {
      utimensat(AT_FDCWD, inside(path).c_str(), long_ago.data(), 0);
    }
  }
}

CompileUnit UnpackedJob::unit() const {
  CompileUnit unit = m_job.unit;
  for (Roots* roots : {&unit.set.roots, &unit.toolchain.roots}) {
    for (Root& root : *roots) {
      root.path = root.role == Root::toolchain ? root.path : moved(root.path);
    }
  }
  for (std::string& header : unit.set.options.forced_includes) {
    header = moved(header);
  }
  unit.directory = moved(unit.directory);
  unit.flags = unit.kind == UnitKind::image ? unit.flags : moved_flags();
  return unit;
}

Environment UnpackedJob::environment(Environment senders) const {
  for (auto& [name, value] : senders) {
    if (name == "CPATH" || name == "C_INCLUDE_PATH" || name == "CPLUS_INCLUDE_PATH") {
      // An empty entry, which means the working directory, must stay.
      for (size_t start = 0; start < value.size();) {
        const std::string path = value.substr(start, value.find(':', start) - start);
        value.replace(start, path.size(), moved(path));
        start += moved(path).size() + 1;
      }
    }
  }
  return senders;
}

cache::Record UnpackedJob::senders_record(cache::Record record) const {
  std::vector<Input> inputs = decode_inputs(record.inputs);
  for (Input& input : inputs) {
    input.place.name = moved_back(input.place.name);
  }
  record.inputs = encode_inputs(inputs);
  record.messages = moved_back(record.messages);
  if (m_job.unit.kind == UnitKind::command) {
    const auto said = cache::details_of<Transcript>(record);
    record.details = pack(Transcript{said.status, moved_back(said.printed),
                                     moved_back(said.messages), moved_back(said.headers)});
  }
  return record;
}

std::string UnpackedJob::moved(const std::string& path) const {
  if (!path.starts_with('/') || !path.starts_with(m_job.base)) {
    return path;
  }
  const auto alias = m_job.aliases.find(absolute(path, "/"));
  return alias == m_job.aliases.end() ? m_folder + path.substr(m_job.base.size())
                                      : alias->second + (path.ends_with('/') ? "/" : "");
}

// Commas separate the options that nvcc passes on.
std::string UnpackedJob::with_moved_paths(const std::string& word) const {
  const size_t comma = word.find(',');
  if (comma != std::string::npos) {
    return with_moved_paths(word.substr(0, comma)) + "," + with_moved_paths(word.substr(comma + 1));
  }
  const size_t slash = std::min(word.find('/'), word.size());
  std::string prefix = word.substr(0, slash);
  replace_all(prefix, "-Xcompiler=", "");
  replace_all(prefix, "--compiler-options=", "");
  const bool is_map = prefix.ends_with("-prefix-map=");
  if (!is_map && std::ranges::count(k_path_prefixes, prefix) == 0) {
    return word;
  }
  const size_t end = is_map ? std::min(word.find('=', slash), word.size()) : word.size();
  return word.substr(0, slash) + moved(word.substr(slash, end - slash)) + word.substr(end);
}

Words UnpackedJob::moved_flags() const {
  const CompileUnit& unit = m_job.unit;
  const Dialect dialect = unit.toolchain.cuda ? Dialect::nvcc : Dialect::gnu;
  const auto given = unit.flags.begin() + (unit.kind == UnitKind::command ? 1 : 0);
  // It comes first, since a compiler takes the last map that fits.
  Words words = Words(unit.flags.begin(), given) +
                Words{fmt::format(
                    "{}-ffile-prefix-map={}=", unit.toolchain.cuda ? "-Xcompiler=" : "", m_folder)};
  for (const Flag& flag : parse_flags({given, unit.flags.end()}, dialect)) {
    const bool names_input =
        flag.effect == Effect::include_dir || flag.effect == Effect::operand ||
        flag.effect == Effect::forced_include || flag.effect == Effect::for_compiler ||
        (flag.effect != Effect::macro && contains(flag.words[0], "-prefix-map="));
    for (const std::string& word : flag.words) {
      // The toolchain's folders do not move, so their maps must also stay as they are.
      if (word.starts_with("-ffile-prefix-map=") ||
          word.starts_with("-Xcompiler=-ffile-prefix-map=")) {
        words.push_back(word);
      }
      words.push_back(names_input ? with_moved_paths(word) : word);
    }
  }
  return words;
}

// An input's name may lack its first slash.
std::string UnpackedJob::moved_back(std::string text) const {
  replace_all(text, m_folder.substr(1) + "/", (m_job.base + "/").substr(1));
  return text;
}

}  // namespace opkiln::daemon
