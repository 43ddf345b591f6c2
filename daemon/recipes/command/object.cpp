#include "daemon/recipes/command/object.hpp"

#include "base/file.hpp"
#include "base/file_stamps.hpp"
#include "cache/details.hpp"
#include "client/protocol/launchers.hpp"
#include "client/protocol/limits.hpp"
#include "daemon/compile/judge.hpp"
#include "daemon/inputs/depfile.hpp"
#include "daemon/recipes/command/folders.hpp"

namespace opkiln::daemon {
namespace {

constexpr std::uint64_t k_mebibyte = 1 << 20;

// Those that can change what the host compiler is or searches.
Words host_flags_of(const std::vector<Flag>& flags) {
  Words words;
  for (const Flag& flag : flags) {
    append(words, flag.name == "-Xcompiler" ? passed_on_by(flag) : Words{});
  }
  CompileOptions options;
  options.add(words, "/");
  return options.flags;
}

Toolchain toolchain_of_command(const Session& session, const std::string& compiler,
                               const CommandLine& line, const CompileOptions& options,
                               const std::optional<CudaInstall>& nvcc) {
  if (!nvcc) {
    return system_toolchain(session, {compiler}, options.flags, line.language);
  }
  Toolchain toolchain = nvcc_toolchain(session, *nvcc, line.arguments,
                                       host_flags_of(parse_flags(options.flags, Dialect::nvcc)));
  Roots own;
  for (const std::string& folder : nvcc->include_dirs) {
    own.push_back({folder, Root::toolchain});
  }
  toolchain.roots = own + toolchain.roots;
  return toolchain;
}

CompileUnit unit_of_command(const Session& session, const std::string& compiler,
                            const CommandLine& line, const std::optional<CudaInstall>& nvcc) {
  const client::Caller& caller = session.caller;
  CompileOptions options(line.dialect);
  options.add(line.options, caller.directory);
  options.add_variable_roots(caller, line.language == "c");
  const std::string path = absolute(line.source, caller.directory);
  Roots roots = Roots{{parent_of(path), Root::source}} + options.roots();
  for (Root& root : roots) {
    root.skips_prescan = contains(root.path, "/torch/include");
  }
  return {.kind = UnitKind::command,
          .name = name_of(path),
          .toolchain = toolchain_of_command(session, compiler, line, options, nvcc),
          .set = {{{{0, name_of(path)}, client::read_source(path)}}, roots, options},
          .flags = Words{compiler} + line.arguments,
          .directory = caller.directory,
          .hides_warnings = true};
}

// Debug information names it, and nvcc makes names for a file's private symbols from it.
bool depends_on_directory(const CommandLine& line) {
  return line.dialect == Dialect::nvcc || std::ranges::any_of(line.options, [](auto& word) {
           return (word.starts_with("-g") && word != "-g0") || word.starts_with("-flto");
         });
}

// The paths that reach the object, its depfile and the messages.
std::string spelling_of(const CommandLine& line, const CompileUnit& unit,
                        const CommandFolders& folders) {
  Words paths = Words{line.source} + line.places;
  paths.push_back(depends_on_directory(line) ? unit.directory : "");
  // The rest are those of CPATH and -Xcompiler, which `places` lacks.
  if (unit.set.roots.size() != line.places.size() + 1) {
    std::ranges::transform(unit.set.roots, std::back_inserter(paths), &Root::path);
  }
  for (std::string& path : paths) {
    path = folders.keyed(path);
  }
  return join(paths, " ");
}

int nvcc_threads(const CommandLine& line) {
  const std::vector<Flag> flags = parse_flags(line.arguments, Dialect::nvcc);
  const int targets = static_cast<int>(std::ranges::count(flags, "-gencode", &Flag::name));
  const std::string asked = value_of(flags, "-t");
  return std::max(1, asked == "0" ? targets : std::min(targets, std::atoi(asked.c_str())));
}

// Until one of its kind has been measured. Each of nvcc's threads may take 5 GB on CUTLASS.
std::uint64_t guess_memory(const CommandLine& line, const CompileUnit& unit) {
  const bool has_torch = std::ranges::any_of(unit.set.roots, &Root::skips_prescan);
  return k_mebibyte * (line.language == "cu" ? (has_torch ? 4096 : 1024) * nvcc_threads(line)
                       : has_torch           ? 2048
                                             : 300);
}

// -MMD leaves out what is under a system folder.
Words without_system_headers(Words headers, const CompileUnit& unit) {
  std::vector<std::pair<std::string, bool>> folders;
  for (const Root& root : unit.all_roots()) {
    const bool is_system =
        root.role == Root::system || root.role == Root::after || root.role == Root::toolchain;
    folders.insert(folders.end(),
                   {{root.prefix(), is_system}, {real_path(root.path) + "/", is_system}});
  }
  std::erase_if(folders, [](auto& folder) { return folder.first == "/"; });
  std::ranges::sort(folders, std::greater());  // So that the nearest comes first.
  const auto is_system = [&](const std::string& header) {
    const auto nearest = std::ranges::find_if(
        folders, [path = absolute(header, unit.directory)](const auto& folder) {
          return path.starts_with(folder.first);
        });
    return nearest != folders.end() && nearest->second;
  };
  headers.erase(std::remove_if(headers.begin() + 1, headers.end(), is_system), headers.end());
  return headers;
}

client::CompileReply reply_from(cache::Entry entry, const CommandLine& line,
                                const CompileUnit& unit, const CommandFolders& folders) {
  const auto said = cache::details_of<Transcript>(*entry.record);
  client::CompileReply reply{.printed = folders.restored(said.printed),
                             .messages = folders.restored(said.messages)};
  if (entry.file.empty()) {
    reply.files[line.output] = std::move(entry.artifact);
  } else {
    reply.copies[line.output] = entry.file;
  }
  if (const DepfileWish& wish = line.depfile; !wish.path.empty()) {
    const Words headers = split(folders.restored(said.headers), "\n");
    reply.files[wish.path] = format_depfile(
        wish.target, wish.has_system_headers ? headers : without_system_headers(headers, unit),
        wish.has_empty_rules);
  }
  return reply;
}

}  // namespace

CommandResult obtain_command_object(Builder& builder, const Session& session,
                                    const std::string& compiler, const CommandLine& line,
                                    const std::optional<CudaInstall>& nvcc) {
  const auto source_stamp = file_stamp(absolute(line.source, session.caller.directory));
  const CompileUnit unit = unit_of_command(session, compiler, line, nvcc);
  const std::optional<Package> package = find_package(unit.source_path(), session.caller);
  const CommandFolders folders(unit, package);
  const auto make_key = [&] {
    RequestKey key = SourceSet{unit.set.sources, unit.all_roots(), unit.set.options}.key("command");
    key.add("language", line.language);
    key.add("paths", spelling_of(line, unit, folders));
    key.add("in a package", !package ? "no" : package->is_editable ? "editable" : "relocated");
    return key;
  };
  std::optional<Transcript> failure;
  const auto build = [&](const Session& shared) {
    try {
      const ScratchDir scratch(shared.caller);
      CompileUnit mapped = unit;
      append(mapped.flags, folders.prefix_maps(scratch.path()));
      Built built = run_unit(shared, mapped, scratch);
      auto said = cache::details_of<Transcript>(built.record);
      for (std::string* text : {&said.printed, &said.messages, &said.headers}) {
        *text = folders.numbered(*text);
      }
      built.record.details = pack(said);
      if (file_stamp(unit.source_path()) != source_stamp) {
        built.uncacheable.mark_input_changed(unit.name + " changed");
      }
      return built;
    } catch (const CommandFailure& failed) {
      failure = failed.transcript;
      throw;
    }
  };
  const std::string name = package && !package->name.empty() ? package->name : "cc";
  try {
    Obtained object = builder.obtain(
        session,
        {.key = make_key(),
         .op = name,
         .kind = "command",
         .variant = unit.name,
         .failure_key = unit.set.folders(),
         .expected_memory = guess_memory(line, unit),
         .memory_family = fmt::format("{} {} {} {}", name, name == "cc" ? unit.directory : "",
                                      line.language, nvcc ? nvcc_threads(line) : 1),
         .is_copied = true,
         .may_run_remotely = true,
         .cores = nvcc ? nvcc_threads(line) : 1,
         .judge = [&](auto& record) { return judge(session, record, Expectation::of(unit)); },
         .build = build,
         .present_inputs =
             [&] { return unit.toolchain.fingerprint.hex() + unit.set.present_inputs(); },
         .remake_key = make_key});
    const bool is_followed = session.caller.environment.contains(client::k_journal_variable);
    Words outside = package && is_followed
                        ? folders_outside(*package, unit, object.entry.record->inputs)
                        : Words{};
    return {reply_from(std::move(object.entry), line, unit, folders), object.compiled,
            std::move(outside)};
  } catch (const Error&) {
    if (!failure) {
      throw;
    }
    return {{.status = failure->status, .printed = failure->printed, .messages = failure->messages},
            true};
  }
}

}  // namespace opkiln::daemon
