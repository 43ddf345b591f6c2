#include "daemon/recipes/command/merging.hpp"

#include <filesystem>

#include "base/file.hpp"
#include "base/parallel_for.hpp"
#include "client/protocol/limits.hpp"
#include "daemon/recipes/command/command.hpp"
#include "daemon/recipes/command/journal.hpp"
#include "daemon/recipes/command/object.hpp"
#include "daemon/recipes/command/package.hpp"

namespace opkiln::daemon {
namespace {

constexpr size_t k_largest_group = 32;  // For the sake of memory.
constexpr int k_most_failed_compiles = 3;

// With most of these, a kernel's code depends on its place or on what else is in its file. Threads
// are asked for where each file's own kernels take minutes and gigabytes.
bool has_flag_against_merging(const CommandLine& line) {
  return std::ranges::any_of(parse_flags(line.arguments, line.dialect), [](const Flag& flag) {
    return is_one_of(flag.name, " -G -lineinfo -t -e -ewp -dlto -lto -keep-device-functions ");
  });
}

template <class Item>
bool holds(const std::vector<Item>& items, const Item& item) {
  return std::ranges::find(items, item) != items.end();
}

std::string first_conflict(const SourceFiles& group, const SourceFile& added) {
  for (const SourceFile* member : group) {
    if (const std::string conflict = conflict_between(*member, added); !conflict.empty()) {
      return fmt::format("with {}, {}", name_of(member->path), conflict);
    }
  }
  return "";
}

Faults each_for(const SourceFiles& files, const std::string& why) {
  Faults faults;
  for (const SourceFile* file : files) {
    faults[file] = why;
  }
  return faults;
}

void require_unchanged(const Placeholder& placeholder, const std::vector<Pass>& passes) {
  std::set<std::string> headers;
  for (const Pass& pass : passes) {
    headers.insert(pass.headers.begin(), pass.headers.end());
  }
  placeholder.require_unchanged({headers.begin(), headers.end()});
}

// For an error in what they all read, or in outside headers: those that have a name which it
// quotes.
SourceFiles users_of_quoted_name(const std::string& error, const SourceFiles& group) {
  const Words parts = split(error, "\"'");
  for (size_t quoted = 1; quoted < parts.size(); quoted += 2) {
    std::string name = parts[quoted].substr(0, parts[quoted].find_first_of("(<"));
    name = name.substr(name.find_last_of(": ") + 1);
    name = name.substr(0, name.find(k_name_suffix));
    const SourceFiles users = filtered(
        group, [&](auto* file) { return file->uses.has(name) || file->headers.mention(name); });
    if (!users.empty() && users.size() < group.size()) {
      return users;
    }
  }
  return group;
}

}  // namespace

std::vector<Placeholders> sets_of_equal_flags(const std::vector<Placeholder>& placeholders) {
  std::map<std::string, Placeholders> by_flags;
  for (const Placeholder& each : placeholders) {
    if (each.is_cuda && std::ranges::any_of(each.roots, &Root::skips_prescan)) {
      const CommandLine line = read_command_line(each.fixed_command, each.caller);
      Words flags = line.arguments + Words{each.fixed_command[0], pack(each.caller)};
      std::erase(flags, line.source);
      append(by_flags[pack(flags)],
             has_flag_against_merging(line) ? Placeholders{} : Placeholders{&each});
    }
  }
  return filtered(transformed(by_flags, [](auto& item) { return item.second; }),
                  [](const Placeholders& set) { return set.size() > 1; });
}

MergeableFiles::MergeableFiles(Builder& builder, const Session& link, Placeholders files)
    : m_builder(builder),
      m_placeholders(std::move(files)),
      m_session(launcher_session(m_placeholders.at(0)->session_from(link))),
      m_folder(placeholder_folder(link.caller) + "/merged"),
      m_root(real_path(
          find_package(m_placeholders[0]->source, m_session.caller).value_or(Package{}).root)),
      m_cores(m_session.executor ? m_session.useful_width() : m_session.job_limit()),
      m_files(m_placeholders.size()) {
  m_session.caller.environment = m_placeholders[0]->fixed_environment;
  m_nvcc = nvcc_at(m_placeholders[0]->fixed_command[0], m_session.caller);
  std::vector<std::vector<cache::Record>> records(m_placeholders.size());
  parallel_for(records.size(), m_session.useful_width(), [&](size_t index) {
    records[index] = m_builder.cache().records_of_key(
        m_session.access, key_of_groups_led_by(*m_placeholders[index]).digest(),
        cache::Lookup::everywhere);
  });
  for (const std::vector<cache::Record>& led : records) {
    append(m_earlier_groups, transformed(led, [](auto& it) { return split(it.details, "\n"); }));
  }
  std::ranges::sort(m_earlier_groups, std::greater(),
                    [](auto& it) { return std::pair(it.size(), it); });
  const bool has_prospect = !m_earlier_groups.empty() || m_placeholders.size() > m_cores;
  parallel_for(has_prospect ? m_files.size() : 0, m_session.job_limit(), [&](size_t index) {
    const Placeholder& placeholder = *m_placeholders[index];
    try {
      auto passes = preprocess(read_command_line(placeholder.fixed_command, m_session.caller));
      require_unchanged(placeholder, passes);
      m_files[index] =
          std::make_unique<SourceFile>(real_path(placeholder.source), std::move(passes));
    } catch (const Error& error) {
      note_apart(placeholder.source, error.what());
    }
  });
}

Placeholders MergeableFiles::placeholders_of(const SourceFiles& group) const {
  Placeholders found;
  for (size_t index = 0; index < m_files.size(); ++index) {
    if (holds<const SourceFile*>(group, m_files[index].get())) {
      found.push_back(m_placeholders[index]);
    }
  }
  return found;
}

const SourceFile* MergeableFiles::file_of(const std::string& placeholder_path) const {
  const auto found = std::ranges::find(m_placeholders, placeholder_path, &Placeholder::path);
  return found == m_placeholders.end() ? nullptr : m_files[found - m_placeholders.begin()].get();
}

CommandLine MergeableFiles::line_for(const std::string& source) const {
  const Words& first = m_placeholders[0]->fixed_command;
  const CommandLine line = read_command_line(first, m_session.caller);
  Words command = Words{first[0]} + line.arguments + Words{"-o", source + ".o"};
  std::ranges::replace(command, line.source, source);
  return read_command_line(command, m_session.caller);
}

std::vector<Pass> MergeableFiles::preprocess(const CommandLine& line) {
  const Words maps = prefix_maps_of(m_session, m_nvcc.path, line, m_nvcc);
  return preprocess_passes(m_session, Words{m_nvcc.path} + line.arguments + maps, m_root,
                           m_header_texts);
}

// As the prefix maps have it, so that the merged source is the same in any folder.
std::string MergeableFiles::spelled(const std::string& file) const {
  const std::string path = real_path(absolute(file, m_session.caller.directory));
  return path.starts_with(m_root + "/") ? "." + path.substr(m_root.size()) : name_of(file);
}

// Which files were merged depends on the cores and on the errors of the time, and is known again by
// records that hold only their names. An object's own key covers all that it was made of.
RequestKey MergeableFiles::key_of_groups_led_by(const Placeholder& leader) const {
  RequestKey key("group");
  key.add("first file", spelled(leader.source));
  key.add_content("its text", cache::Digest::of(client::read_source(leader.source)));
  return key;
}

void MergeableFiles::remember(const SourceFiles& group) {
  const Words names = transformed(group, [&](auto* file) { return spelled(file->path); });
  if (holds(m_earlier_groups, names)) {
    return;
  }
  const Placeholder& leader = *placeholders_of({group[0]}).at(0);
  Built list{.record = {.details = join(names, "\n"), .compiler = cache::Compiler::nvcc}};
  list.artifact = list.record.details;
  const BuildRequest request{
      .key = key_of_groups_led_by(leader),
      .op = find_package(leader.source, m_session.caller).value_or(Package{}).name,
      .kind = "group",
      .variant = name_of(leader.source)};
  request.complete(list, 0);
  list.record.fingerprint = list.record.artifact;
  m_builder.cache().add(m_session.access, list.record, list.artifact);
}

void MergeableFiles::note_apart(const std::string& source, std::string_view why) const {
  write_event(journal_of(m_session.caller), {{"apart", spelled(source)}, {"because", why}});
}

std::vector<SourceFiles> MergeableFiles::cached_groups(SourceFiles& remaining) {
  std::vector<SourceFiles> groups;
  for (const Words& names : m_earlier_groups) {
    SourceFiles group;
    for (const std::string& name : names) {
      const auto file =
          std::ranges::find(remaining, name, [&](auto* it) { return spelled(it->path); });
      if (file != remaining.end() && !holds(group, *file) &&
          first_conflict(group, **file).empty()) {
        group.push_back(*file);
      }
    }
    if (auto object = group.size() == names.size() && group.size() > 1
                          ? attempt(group, false).object
                          : std::nullopt) {
      m_cached[group] = std::move(*object);
      std::erase_if(remaining, [&](auto* file) { return holds(group, file); });
      groups.push_back(group);
    }
  }
  return groups;
}

std::vector<SourceFiles> MergeableFiles::new_groups(const SourceFiles& files) const {
  std::vector<SourceFiles> kinds;
  std::map<const SourceFile*, std::string> conflicts;
  for (const SourceFile* file : files) {
    const auto kind = std::ranges::find_if(kinds, [&](const SourceFiles& members) {
      const std::string conflict = first_conflict(members, *file);
      conflicts.try_emplace(file, conflict);
      return conflict.empty();
    });
    (kind == kinds.end() ? kinds.emplace_back() : *kind).push_back(file);
  }
  for (const SourceFiles& kind : kinds) {
    if (kind.size() == 1 && conflicts.contains(kind[0])) {
      note_apart(kind[0]->path, conflicts[kind[0]]);
    }
  }
  // No group is to take much longer than a core's share of the files.
  const size_t share = std::min(k_largest_group, (files.size() + m_cores - 1) / m_cores);
  std::vector<SourceFiles> groups;
  for (const SourceFiles& kind : kinds) {
    const size_t count =
        std::max(m_cores * kind.size() / files.size(), (kind.size() + share - 1) / share);
    for (size_t part = 0; part < count; ++part) {
      groups.emplace_back(kind.data() + kind.size() * part / count,
                          kind.data() + kind.size() * (part + 1) / count);
    }
  }
  std::erase_if(groups, [](const SourceFiles& group) { return group.size() < 2; });
  std::ranges::sort(groups, std::greater(), &SourceFiles::size);
  return groups;
}

std::vector<SourceFiles> MergeableFiles::choose_groups() {
  SourceFiles remaining =
      transformed(m_files, [](auto& it) -> const SourceFile* { return it.get(); });
  std::erase(remaining, nullptr);
  std::vector<SourceFiles> groups = cached_groups(remaining);
  if (m_session.may_compile()) {
    append(groups, new_groups(remaining));
  }
  return groups;
}

std::optional<MergedObject> MergeableFiles::compile(SourceFiles group) {
  if (const auto cached = m_cached.find(group); cached != m_cached.end()) {
    return cached->second;
  }
  for (int failures = 0; group.size() > 1;) {
    Attempt outcome = attempt(group, true);
    if (outcome.object) {
      return outcome.object;
    }
    if (outcome.has_compiled && ++failures == k_most_failed_compiles) {
      outcome.faults.merge(each_for(group, "other files have made its group fail too often"));
    }
    for (const auto& [file, why] : outcome.faults) {
      note_apart(file->path, why);
      std::erase(group, file);
    }
  }
  return std::nullopt;
}

Faults MergeableFiles::changed_members(const SourceFiles& group) const {
  Faults faults;
  for (const SourceFile* file : group) {
    try {
      require_unchanged(*placeholders_of({file}).at(0), file->passes);
    } catch (const Error& error) {
      faults[file] = error.what();
    }
  }
  return faults;
}

MergeableFiles::Attempt MergeableFiles::attempt(const SourceFiles& group, bool may_compile) {
  try {
    const auto source = std::make_shared<const MergedSource>(
        group, [&](const std::string& file) { return spelled(file); });
    const std::string path =
        fmt::format("{}/{}/{}_and_{}_more.cu", m_folder, unique_token(),
                    std::filesystem::path(group[0]->path).stem().string(), group.size() - 1);
    write_file(path, source->text);
    CommandLine line = line_for(path);
    line.is_merged = true;
    if (Faults changed = may_compile ? source->changed_files(preprocess(line)) : Faults{};
        !changed.empty()) {
      return {.faults = std::move(changed)};
    }
    const Words sources = transformed(placeholders_of(group), [](auto* it) { return it->source; });
    write_event(journal_of(m_session.caller), {{"merged", path}, {"from", sources}});
    const std::optional<CommandResult> result =
        may_compile ? obtain_command_object(m_builder, m_session, m_nvcc.path, line, m_nvcc)
                    : find_command_object(m_builder, m_session, m_nvcc.path, line, m_nvcc);
    if (!result || result->reply.status != 0) {
      const std::string messages = result ? result->reply.messages : "";
      const std::string why =
          "among the other files it gives an error" + rest_of_line(messages, "error");
      return {.faults = each_for(blamed_by(messages, group), why), .has_compiled = true};
    }
    if (Faults changed = changed_members(group); !changed.empty()) {
      return {.faults = std::move(changed), .has_compiled = true};
    }
    write_file(line.output, object_in(result->reply));
    MergedObject merged{placeholders_of(group), line.output, result->reply.messages, source};
    for (const Placeholder* member : merged.members) {
      write_event(journal_of(m_session.caller), {{"done", member->source},
                                                 {"hit", !result->compiled},
                                                 {"outside", result->outside},
                                                 {"merged into", name_of(path)}});
    }
    return {std::move(merged)};
  } catch (const Error& error) {
    return {.faults = each_for(group, error.what())};
  }
}

// Those with a file of their own that has an error, or else those that are named at all.
SourceFiles MergeableFiles::blamed_by(const std::string& messages, const SourceFiles& group) const {
  const std::string errors =
      join(filtered(split(messages, "\n"), [](auto& it) { return contains(it, " error"); }), "\n");
  for (const std::string& text : {errors, messages}) {
    std::set<const SourceFile*> blamed;
    std::map<std::string, SourceFiles> readers;
    for (const SourceFile* file : group) {
      for (const std::string& name : std::set(file->files.begin(), file->files.end())) {
        readers[spelled(name)].push_back(file);
      }
    }
    for (const auto& [name, files] : readers) {
      if (files.size() < group.size() &&
          (contains(text, name + "(") || contains(text, name + ":"))) {
        blamed.insert(files.begin(), files.end());
      }
    }
    if (!blamed.empty()) {
      return {blamed.begin(), blamed.end()};
    }
  }
  return users_of_quoted_name(rest_of_line(errors, "error"), group);
}

}  // namespace opkiln::daemon
