#include "daemon/recipes/command/object.hpp"

#include "base/file.hpp"
#include "base/file_stamps.hpp"
#include "cache/details.hpp"
#include "client/protocol/jits.hpp"
#include "client/protocol/launchers.hpp"
#include "client/protocol/limits.hpp"
#include "daemon/build/miss.hpp"
#include "daemon/compile/bindings.hpp"
#include "daemon/compile/judge.hpp"
#include "daemon/inputs/tracker.hpp"
#include "daemon/recipes/command/folders.hpp"
#include "daemon/recipes/command/jit_link.hpp"
#include "daemon/recipes/command/jit_source.hpp"
#include "daemon/recipes/command/journal.hpp"
#include "daemon/recipes/jit/absent_compilers.hpp"
#include "daemon/recipes/jit/usage.hpp"

namespace opkiln::daemon {
namespace {

constexpr std::uint64_t k_mebibyte = 1 << 20;

// Those that can change what the host compiler is or searches.
Words host_flags_of(const std::vector<Flag>& flags) {
  Words words;
  for (const Flag& flag : flags) {
    append(words, flag.name == "-Xcompiler" ? passed_on_by(flag)
                  : flag.is_gnu_only        ? flag.words
                                            : Words{});
  }
  CompileOptions options;
  options.add(words, "/");
  return options.flags;
}

Toolchain toolchain_of_command(const Session& session, const std::string& compiler,
                               const CommandLine& line, const CompileOptions& options,
                               const std::optional<CudaInstall>& nvcc) {
  if (!line.jit.empty() && lacks_toolchain(Words{compiler} + line.arguments)) {
    return {};
  }
  if (!nvcc) {
    Toolchain toolchain = system_toolchain(session, {compiler}, options.flags, line.language);
    if (toolchain.is_clang && std::ranges::count(options.flags, "-grecord-gcc-switches") > 0) {
      fail("with -grecord-gcc-switches, Clang puts its whole command line into the object");
    }
    return toolchain;
  }
  Toolchain toolchain = nvcc_toolchain(session, *nvcc, line.arguments,
                                       host_flags_of(parse_flags(options.flags, Dialect::nvcc)));
  const auto as_root = [](const std::string& folder) { return Root{folder, Root::toolchain}; };
  toolchain.roots = transformed(nvcc->include_dirs, as_root) + toolchain.roots;
  return toolchain;
}

CompileUnit unit_of_command(const Session& session, const std::string& compiler,
                            const CommandLine& line, const std::optional<CudaInstall>& nvcc) {
  const client::Caller& caller = session.caller;
  CompileOptions options(line.dialect);
  options.add(line.options, caller.directory);
  if (!options.unaccounted.empty()) {
    fail("it has the option {}", options.unaccounted);
  }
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

// Compilers prefer $PWD, which may lead through links.
std::string spelled_directory(const client::Caller& caller) {
  const std::string named = variable(caller.environment, "PWD").value_or("");
  const bool is_right =
      named != caller.directory && named.starts_with('/') && real_path(named) == caller.directory;
  return is_right ? named : caller.directory;
}

// The paths that reach the object, its depfile and the messages.
std::string spelling_of(const CommandLine& line, const std::string& directory,
                        const CommandFolders& folders) {
  Words paths = Words{line.source} + line.places;
  paths.push_back(depends_on_directory(line) ? directory : "");
  return join(transformed(paths, [&](auto& path) { return folders.keyed(path); }), " ");
}

// Records that name no target were stored with no regard to precompiled headers, whose own headers
// are not listed, nor to the folder in which the assembler looks for files.
bool may_lack_inputs(const cache::Record& record, const CompileUnit& unit) {
  if (!record.target.empty()) {
    return false;
  }
  const SourceSet& set = unit.set;
  const Directives own = scan_directives(set.sources[0].text);
  const std::vector<Input> inputs = decode_inputs(record.inputs);
  const auto is_listed = [&](const Directive& include) {
    return std::ranges::any_of(inputs, [&](const Input& input) {
      return input.state == Input::file && input.place.name == include.name;
    });
  };
  return own.starts_with_computed_include ||
         !std::all_of(own.includes.data(), own.includes.data() + own.leading_includes, is_listed) ||
         !survey_includes(set.roots, set.sources, set.options.defines).assembler_input.empty();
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

// -MMD leaves out what was found through a system folder. A header stays if another folder holds it
// too, since a build that misses a dependency goes stale.
Words without_system_headers(Words headers, const CompileUnit& unit) {
  Words of_system;
  Words of_user;
  if (unit.toolchain.cuda) {
    of_user = unit.toolchain.cuda->toolchain.include_dirs;  // nvcc passes them with -I.
  }
  for (const Root& root : unit.all_roots()) {
    if (root.role == Root::source || root.role == Root::quote || root.role == Root::include) {
      of_user.push_back(root.prefix());
    } else if (const std::string real = real_path(root.path); !real.empty()) {
      append(of_system, {root.prefix(), real + "/"});
    }
  }
  const auto is_system = [&](const std::string& header) {
    const std::string path = absolute(header, unit.directory);
    const auto holds_it = [&](const std::string& folder) { return path.starts_with(folder); };
    return std::ranges::any_of(of_system, holds_it) && std::ranges::none_of(of_user, holds_it);
  };
  const auto first = headers.begin() + (headers.empty() ? 0 : 1);
  headers.erase(std::remove_if(first, headers.end(), is_system), headers.end());
  return headers;
}

client::CompileReply reply_from(cache::Entry entry, const CommandLine& line,
                                const CompileUnit& unit, const CommandFolders& folders) {
  const auto said = cache::details_of<Transcript>(*entry.record);
  client::CompileReply reply{.printed = folders.restored(said.printed),
                             .messages = folders.restored(said.messages)};
  put_output(reply, line.output, std::move(entry));
  if (const DepfileRequest& depfile = line.depfile; !depfile.path.empty()) {
    Words headers = split(folders.restored(said.headers), "\n");
    if (unit.toolchain.command.empty()) {  // Its headers are not here either.
      std::erase_if(headers, [&](auto& it) { return !is_present(absolute(it, unit.directory)); });
    }
    reply.files[depfile.path] =
        format_depfile(depfile.target,
                       depfile.has_system_headers ? headers : without_system_headers(headers, unit),
                       depfile.has_empty_rules);
    if (line.dialect == Dialect::nvcc) {
      replace_all(reply.files[depfile.path], "\\#", "#");  // It escapes only blanks.
    }
  }
  return reply;
}

RequestKey key_of_command(const CompileUnit& unit, const CommandLine& line,
                          const std::optional<Package>& package, const CommandFolders& folders,
                          const client::Caller& caller) {
  RequestKey key = SourceSet{unit.set.sources, unit.all_roots(), unit.set.options}.key("command");
  key.add("language", line.language);
  key.add("paths",
          spelling_of(line, package ? unit.directory : spelled_directory(caller), folders));
  // Clang warns that it has no use for these.
  if (const Words unused = unit.set.options.library_dirs + unit.set.options.libraries;
      unit.toolchain.is_clang && !unused.empty()) {
    key.add("link flags", unused);
  }
  key.add("in a package", !package ? "no" : package->is_editable ? "editable" : "relocated");
  return key;
}

std::string op_of_command(const CommandLine& line, const CompileUnit& unit,
                          const std::optional<Package>& package) {
  if (!line.jit.empty()) {
    return line.jit;
  }
  return package && !package->name.empty() ? package->name : name_for_listings(unit.source_path());
}

Obtained obtain_for_jit(Builder& builder, const Session& session, BuildRequest request,
                        const JitSource& jit, const CompileUnit& unit) {
  const bool has_toolchain = !unit.toolchain.command.empty();
  request.judge = [&](const cache::Record& record) {
    return judge(session, jit.as_seen_here(record, has_toolchain),
                 has_toolchain ? Expectation::of(unit) : Expectation{.roots = unit.set.roots});
  };
  request.prepare = [&](const Session& shared) { note_jit_miss(builder, shared, request); };
  return has_toolchain ? builder.obtain(session, request)
                       : obtain_without_toolchain(builder, session, request);
}

// An install that follows the build is also told what the compile read.
CommandResult result_for_build(Obtained object, const CommandLine& line, const CompileUnit& unit,
                               const CommandFolders& folders, const std::optional<Package>& package,
                               bool is_followed) {
  const cache::Record& record = *object.entry.record;
  Words outside = package && is_followed ? folders_outside(*package, unit, record.inputs) : Words{};
  std::string headers =
      is_followed ? folders.restored(cache::details_of<Transcript>(record).headers) : "";
  return {reply_from(std::move(object.entry), line, unit, folders), object.compiled,
          std::move(outside), std::move(headers)};
}

// With the note that its link needs, if one follows in a JIT's workspace.
CommandResult result_for_jit(Builder& builder, const Session& session, Obtained object,
                             const CommandLine& line, const CompileUnit& unit,
                             const CommandFolders& folders) {
  const std::shared_ptr<const cache::Record> record = object.entry.record;
  if (!object.uncacheable.reason.empty()) {
    note_jit_uncached(session, line.jit + " " + unit.name, object.uncacheable.reason);
  } else {
    note_jit_use(builder, session, line.jit, *record, object.compiled);
  }
  if (!unit.toolchain.command.empty()) {
    keep_compilers_answers(builder, session, unit.flags[0]);
  }
  CommandResult result{reply_from(std::move(object.entry), line, unit, folders), object.compiled};
  if (line.output.ends_with(".o") &&
      std::ranges::count(client::k_jit_libraries, line.jit, &client::JitLibrary::name) > 0) {
    result.reply.files.insert(
        note_for_link(line.output, record->artifact, JitSource(unit).identity_of(*record)));
  }
  return result;
}

}  // namespace

void put_output(client::CompileReply& reply, const std::string& path, cache::Entry entry) {
  if (entry.file.empty()) {
    reply.files[path] = std::move(entry.artifact);
  } else {
    reply.copies[path] = entry.file;
  }
}

Obtained obtain_without_toolchain(Builder& builder, const Session& session,
                                  const BuildRequest& request) try {
  Session fetching = session;
  fetching.settings.no_compile = true;
  return builder.obtain(fetching, request);
} catch (const Miss& miss) {
  note_jit_miss(builder, session, request);
  throw Miss(fmt::format("{} is not in the cache ({}), and this machine has no toolchain to build "
                         "it with. Run the same job under `opkiln run` on one that has.",
                         request.description(), miss.reason),
             miss.reason);
}

CommandResult obtain_command_object(Builder& builder, const Session& session,
                                    const std::string& compiler, const CommandLine& line,
                                    const std::optional<CudaInstall>& nvcc) {
  const auto source_stamp = file_stamp(absolute(line.source, session.caller.directory));
  const CompileUnit unit = unit_of_command(session, compiler, line, nvcc);
  const std::optional<Package> package = find_package(unit.source_path(), session.caller);
  const auto jit = line.jit.empty() ? std::nullopt : std::optional<JitSource>(unit);
  const CommandFolders folders =
      jit ? CommandFolders(unit, jit->site_folder()) : CommandFolders(unit, package);
  const auto make_key = [&] {
    return jit ? jit->key(line, session.caller)
               : key_of_command(unit, line, package, folders, session.caller);
  };
  // Only an install can build again if the link or the load fails.
  const bool is_followed = session.caller.environment.contains(client::k_journal_variable);
  BindingsCompile compile(builder, unit,
                          package && is_followed && allows_embedded_clang(session) &&
                              !variable(session.caller.environment, "CC"));
  JournalledJob job(session.caller, unit.source_path());
  std::optional<Transcript> failure;
  const auto build = [&](const Session& shared) {
    const ScratchDir scratch(shared.caller);
    try {
      CompileUnit mapped = unit;
      append(mapped.flags, folders.prefix_maps(scratch.path()));
      Session running = job.while_compiling(shared);
      if (package) {
        running.caller.environment.erase("PWD");  // No map covers that spelling.
      }
      Built built = compile.run(running, mapped, scratch);
      built.record.target = session.caller.cpu.architecture;
      if (!nvcc && !unit.toolchain.is_clang &&
          scan_directives(unit.set.sources[0].text).starts_with_computed_include) {
        built.uncacheable.add({"a macro names its first header, which may be precompiled"});
      }
      auto said = cache::details_of<Transcript>(built.record);
      for (std::string* text : {&said.printed, &said.messages, &said.headers}) {
        *text = folders.numbered(*text);
      }
      built.record.details = pack(said);
      if (jit) {
        jit->make_portable(built.record);
      }
      if (file_stamp(unit.source_path()) != source_stamp) {
        built.uncacheable.mark_input_changed(unit.name + " changed");
      }
      return built;
    } catch (const CommandFailure& failed) {
      failure = failed.transcript;
      replace_all(failure->messages, scratch / "opkiln_output", line.output);
      throw;
    }
  };
  const std::string name = op_of_command(line, unit, package);
  try {
    const BuildRequest request{
        .key = make_key(),
        .op = name,
        .kind = "command",
        .variant = unit.name,
        .failure_key = unit.set.folders(),
        .expected_memory = guess_memory(line, unit),
        .memory_family = fmt::format("{} {} {} {} {}", name, name == "cc" ? unit.directory : "",
                                     line.language, nvcc ? nvcc_threads(line) : 1, line.is_merged),
        .is_copied = true,
        .may_run_remotely = true,
        .cores = nvcc ? nvcc_threads(line) : 1,
        .judge =
            [&](auto& record) {
              const Verdict verdict = compile.judge_record(session, record);
              return verdict.rank && may_lack_inputs(record, unit)
                         ? Verdict::other_headers(
                               "an earlier opkiln may not have listed all that it read")
                         : verdict;
            },
        .prepare = [&](const Session& shared) { compile.prepare(job.while_preparing(shared)); },
        .build = build,
        .present_inputs =
            [&] { return unit.toolchain.fingerprint.hex() + unit.set.present_inputs(); },
        .remake_key = make_key};
    if (jit) {
      return result_for_jit(builder, session, obtain_for_jit(builder, session, request, *jit, unit),
                            line, unit, folders);
    }
    Obtained object = builder.obtain(job.while_waiting(session), request);
    job.succeed(object);
    return result_for_build(std::move(object), line, unit, folders, package, is_followed);
  } catch (const Error&) {
    if (!failure) {
      throw;
    }
    write_event(journal_of(session.caller), {{"failed", unit.name}});
    if (unit.toolchain.is_clang && !nvcc) {
      unlink(absolute(line.output, unit.directory).c_str());  // As it would have.
    }
    return {{.status = failure->status, .printed = failure->printed, .messages = failure->messages},
            true};
  }
}

Words prefix_maps_of(const Session& session, const std::string& compiler, const CommandLine& line,
                     const std::optional<CudaInstall>& nvcc) {
  const CompileUnit unit = unit_of_command(session, compiler, line, nvcc);
  return CommandFolders(unit, find_package(unit.source_path(), session.caller))
      .prefix_maps("/opkiln-scratch");
}

std::string object_in(const client::CompileReply& reply) {
  return reply.copies.empty() ? reply.files.begin()->second
                              : client::read_output(reply.copies.begin()->second);
}

std::optional<CommandResult> find_command_object(Builder& builder, Session session,
                                                 const std::string& compiler,
                                                 const CommandLine& line,
                                                 const std::optional<CudaInstall>& nvcc) try {
  session.purpose = Purpose::explain;
  return obtain_command_object(builder, session, compiler, line, nvcc);
} catch (const Miss&) {
  return std::nullopt;
}

}  // namespace opkiln::daemon
