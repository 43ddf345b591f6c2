#include "daemon/executors/relocation.hpp"

#include <ranges>

#include "client/protocol/caller.hpp"
#include "daemon/executors/compiler_search.hpp"

namespace opkiln::daemon {
namespace {

// By the innermost folder that holds it, which is the last in order. Nothing if none does.
std::optional<std::string> translated(const std::string& path,
                                      const std::map<std::string, std::string>& folders) {
  for (const auto& [from, to] : std::views::reverse(folders)) {
    if (path.starts_with(from)) {
      return to + path.substr(from.size());
    }
    if (path + "/" == from) {
      return trimmed_end(to, "/");
    }
  }
  return std::nullopt;
}

// Takes a path to run from the first slash of a word to that word's end.
std::string with_translated_paths(std::string text,
                                  const std::map<std::string, std::string>& folders) {
  for (size_t start = 0; (start = text.find('/', start)) != std::string::npos;) {
    const std::string path = text.substr(start, text.find_first_of("\n :='\"", start) - start);
    const std::string replacement = translated(path, folders).value_or(path);
    text.replace(start, path.size(), replacement);
    start += replacement.size();
  }
  return text;
}

bool has_identity_of(const RemoteJob& job, const Session& session, const Toolchain& toolchain) try {
  return toolchain_identity(session, {.toolchain = toolchain, .flags = job.unit.flags}) ==
         job.toolchain;
} catch (const Error&) {
  return false;
}

// The executor passes on what only the node's Python knows.
client::Caller describe_node() {
  client::Caller node = client::describe_caller();
  node.directory = "/";
  node.package_dirs = split(variable(node.environment, "_OPKILN_PACKAGE_DIRS").value_or(""), ":");
  node.python_prefix = variable(node.environment, "_OPKILN_PREFIX").value_or("");
  return node;
}

// A compiler finds its assembler and libraries through these.
Environment with_search_paths(Environment senders, const Environment& nodes) {
  for (const char* name : {"PATH", "LD_LIBRARY_PATH"}) {
    if (const auto own = variable(nodes, name)) {
      senders[name] = trimmed_end(*own + ":" + variable(senders, name).value_or(""), ":");
    }
  }
  return senders;
}

}  // namespace

std::optional<Relocation> Relocation::find(Session& session, RemoteJob& job) {
  if (has_identity_of(job, session, job.unit.toolchain)) {
    return Relocation();
  }
  const client::Caller node = describe_node();
  const Environment senders = session.caller.environment;
  for (const Toolchain& toolchain : similar_toolchains(job, node)) {
    for (const Environment& environment : {with_search_paths(senders, node.environment), senders}) {
      session.caller.environment = environment;
      if (auto relocation = has_identity_of(job, session, toolchain)
                                ? between(session, job, toolchain)
                                : std::nullopt) {
        relocation->apply(job, toolchain);
        return relocation;
      }
    }
  }
  return std::nullopt;
}

// A record names headers by their folder's number, so the two must have as many folders. The sender
// then checks that its own hold the same files.
std::optional<Relocation> Relocation::between(const Session& session, const RemoteJob& job,
                                              Toolchain found) {
  if (!found.cuda) {
    found = system_toolchain(session, found.command, found.probed_flags, found.language);
  }
  const std::vector<BuiltInFolder> folders = built_in_folders(session, found);
  if (folders.size() != job.built_in_folders.size()) {
    return std::nullopt;
  }
  Relocation relocation;
  for (const auto spelling : {&BuiltInFolder::real, &BuiltInFolder::path}) {
    for (size_t index = 0; index < folders.size(); ++index) {
      const std::string nodes = trimmed_end(folders[index].*spelling, "/");
      const std::string senders = trimmed_end(job.built_in_folders[index].*spelling, "/");
      if (nodes.empty() || senders.empty()) {
        return std::nullopt;
      }
      // Compilers search a folder as they spell it, and report the real path of what they find.
      relocation.m_to_node[senders + "/"] = nodes + "/";
      relocation.m_to_sender.emplace(nodes + "/", senders + "/");
    }
  }
  const auto has_counterpart = [&](const Root& root) {
    return root.role != Root::toolchain || relocation.m_to_node.contains(root.prefix());
  };
  return std::ranges::all_of(job.unit.toolchain.roots, has_counterpart) ? std::optional(relocation)
                                                                        : std::nullopt;
}

void Relocation::apply(RemoteJob& job, const Toolchain& found) const {
  job.unit.flags = flags_for(job.unit, found);
  job.unit.toolchain = found;
  for (Root& root : job.unit.toolchain.roots) {
    root.path =
        root.role == Root::toolchain ? trimmed_end(m_to_node.at(root.prefix()), "/") : root.path;
  }
  for (auto& [alias, folder] : job.aliases) {
    folder = translated(folder, m_to_node).value_or(folder);
  }
}

Words Relocation::flags_for(const CompileUnit& unit, const Toolchain& found) const {
  if (unit.kind == UnitKind::image) {
    return unit.flags;
  }
  const bool is_nvcc = found.cuda.has_value();
  const bool is_command = unit.kind == UnitKind::command;
  Words words = maps_to_sender(is_nvcc);
  for (const Flag& flag : parse_flags({unit.flags.begin() + (is_command ? 1 : 0), unit.flags.end()},
                                      is_nvcc ? Dialect::nvcc : Dialect::gnu)) {
    append(words, is_nvcc && flag.name == "-ccbin" ? Words{} : flag.words);
    // What hides the sender's folders from an object must hide the node's too.
    if (const std::string& word = flag.words[0];
        flag.effect != Effect::macro && flag.words.size() == 1 && contains(word, "-prefix-map=")) {
      words.push_back(with_translated_paths(word, m_to_node));
    }
  }
  if (!is_command) {
    return words;
  }
  return (is_nvcc ? Words{found.cuda->toolchain.path, "-ccbin", found.cuda->host_compiler}
                  : Words{found.command[0]}) +
         words;
}

// For __FILE__ and debug information. Inner folders come last, as compilers take the last map.
Words Relocation::maps_to_sender(bool is_nvcc) const {
  Words maps;
  for (const auto& [nodes, senders] : m_to_sender) {
    // A map ends at an equals sign, and nvcc hands it to a shell.
    if ((nodes + senders).find_first_of(is_nvcc ? "=, \t\n'\"\\$`;&|<>()*?" : "=") == nodes.npos) {
      maps.push_back(fmt::format("{}-ffile-prefix-map={}={}", is_nvcc ? "-Xcompiler=" : "",
                                 trimmed_end(nodes, "/"), trimmed_end(senders, "/")));
    }
  }
  return maps;
}

void Relocation::restore(cache::Record& record, const CompileUnit& unit) const {
  if (m_to_sender.empty()) {
    return;
  }
  // Not all of nvcc's folders are numbered. An input's name may also lack its first slash.
  const Roots roots = unit.all_roots();
  std::vector<Input> inputs = decode_inputs(record.inputs);
  for (auto& [place, state, digest] : inputs) {
    const bool is_absolute = place.root == RootedPath::k_absolute;
    if (unit.toolchain.cuda && (is_absolute || roots.at(place.root).path.empty())) {
      const std::string path = place.path(roots);
      place.name = translated(path, m_to_sender).value_or(path).substr(is_absolute ? 0 : 1);
    }
  }
  record.inputs = tidy_inputs(encode_inputs(inputs));
  record.messages = with_translated_paths(record.messages, m_to_sender);
  if (unit.kind == UnitKind::command) {
    auto said = cache::details_of<Transcript>(record);
    const auto senders_path = [&](const std::string& header) {
      // nvcc reaches its headers through "bin/..".
      const auto path = translated(header, m_to_sender);
      return path || !header.starts_with('/')
                 ? path.value_or(header)
                 : translated(real_path(header), m_to_sender).value_or(header);
    };
    said.headers = join(transformed(split(said.headers, "\n"), senders_path), "\n");
    said.messages = with_translated_paths(said.messages, m_to_sender);
    record.details = pack(said);
  }
}

}  // namespace opkiln::daemon
