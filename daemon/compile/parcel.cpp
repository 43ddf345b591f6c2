#include "daemon/compile/parcel.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <filesystem>
#include <set>

#include "client/protocol/folders.hpp"
#include "client/protocol/limits.hpp"
#include "daemon/inputs/include_walk.hpp"

namespace opkiln::daemon {
namespace {

// What may stand before a path in a word of a command, if that path names an input.
constexpr std::array k_path_openings{"",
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

void add_scratch_files(RemoteJob& job, const ScratchDir& scratch) {
  job.base = scratch.path();
  for (const auto& entry : std::filesystem::recursive_directory_iterator(scratch.path())) {
    if (entry.is_regular_file()) {
      job.files[entry.path()] = client::read_source(entry.path());
    }
  }
}

// Follows every include, whichever way its conditionals go. Folders matter too, since a record
// tells a folder that is absent from one that lacks a header.
void add_reachable_files(RemoteJob& job) {
  const CompileUnit& unit = job.unit;
  const Roots roots = unit.all_roots();
  std::set<std::string> toolchains;
  for (const Root& root : roots) {
    toolchains.insert(root.role == Root::toolchain ? real_path(root.path) : "/");
  }
  std::set<std::string> places{unit.directory.empty() ? "/" : unit.directory};
  for (const Root& root : roots) {
    if (root.role != Root::toolchain && root.role != Root::source &&
        toolchains.contains(real_path(root.path))) {
      job.aliases[root.path] = real_path(root.path);
    } else if (root.role != Root::toolchain) {
      places.insert(root.path);
    }
  }
  IncludeWalk walk(roots);
  walk.walk(unit.set.sources, unit.set.options.defines);
  for (const Input& input : walk.inputs()) {
    const RootedPath& place = input.place;
    if (place.root == RootedPath::k_absolute || roots[place.root].role == Root::toolchain ||
        job.aliases.contains(roots[place.root].path)) {
      continue;
    }
    if (input.state == Input::file) {
      job.files[place.path(roots)] = client::read_source(place.path(roots));
    } else {
      places.insert(place.path(roots));
    }
  }
  const std::string& text = unit.set.sources[0].text;
  if (unit.kind == UnitKind::command ||
      cache::file_digest(unit.source_path()) == cache::Digest::of(text)) {
    job.files[unit.source_path()] = text;
  }
  std::set<std::string> folders;
  for (const std::string& place : places) {
    folders.insert(client::nearest_existing(place));
  }
  std::ranges::copy_if(folders, std::back_inserter(job.folders),
                       [](auto& path) { return folder_stamp(path).has_value(); });
}

}  // namespace

RemoteJob RemoteJob::of(const CompileUnit& unit, const ScratchDir& scratch) {
  RemoteJob job{unit};
  job.unit.output.clear();
  unit.kind == UnitKind::image ? add_scratch_files(job, scratch) : add_reachable_files(job);
  return job;
}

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
    const auto said = unpack<Transcript>(record.signatures);
    record.signatures = pack(Transcript{said.status, moved_back(said.printed),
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

// Commas part the options that nvcc passes on.
std::string UnpackedJob::with_moved_paths(const std::string& word) const {
  const size_t comma = word.find(',');
  if (comma != std::string::npos) {
    return with_moved_paths(word.substr(0, comma)) + "," + with_moved_paths(word.substr(comma + 1));
  }
  const size_t slash = std::min(word.find('/'), word.size());
  std::string opening = word.substr(0, slash);
  replace_all(opening, "-Xcompiler=", "");
  replace_all(opening, "--compiler-options=", "");
  const bool is_map = opening.ends_with("-prefix-map=");
  if (!is_map && std::ranges::count(k_path_openings, opening) == 0) {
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
