#include "daemon/recipes/command/link.hpp"

#include "base/file.hpp"
#include "base/parallel_for.hpp"
#include "daemon/recipes/command/command.hpp"
#include "daemon/recipes/command/journal.hpp"
#include "daemon/recipes/command/object.hpp"
#include "daemon/recipes/merge/linking.hpp"

namespace opkiln::daemon {
namespace {

void remove_all(Placeholders& files, const Placeholders& unwanted) {
  std::erase_if(files, [&](auto* file) { return std::ranges::count(unwanted, file) > 0; });
}

// They are to be one compile, which lacks nothing but its turn.
void report_queued(const Placeholders& files) {
  const Words sources = transformed(files, [](auto* file) { return file->source; });
  write_event(journal_of(files.at(0)->caller), {{"queued", sources}});
}

}  // namespace

PendingLink::PendingLink(Builder& builder, const Session& session, const client::CompileSpec& spec)
    : m_builder(builder), m_session(session), m_run(spec.run) {
  const Dialect dialect = dialect_of(spec.command.at(0));
  command = expand_response_files(spec.command, dialect, session.caller.directory);
  for (size_t index = 1; index < command.size(); ++index) {
    const bool is_output = command[index - 1] == "-o" || command[index - 1] == "--output-file";
    auto found = is_output ? std::nullopt : placeholder_named(command[index], session.caller);
    if (found) {
      command[index] = found->path;
      found->mark("claimed");
      if (std::ranges::count(placeholders, found->path, &Placeholder::path) == 0) {
        write_event(journal_of(session.caller), {{"claimed", found->source}});
        placeholders.push_back(std::move(*found));
      }
    }
  }
}

bool PendingLink::makes_shared_library() const {
  return std::ranges::count(command, "-shared") + std::ranges::count(command, "--shared") > 0;
}

std::string PendingLink::new_file(const std::string& name) const {
  return fmt::format("{}/objects/{}-{}", placeholder_folder(m_session.caller), unique_token(),
                     name);
}

std::vector<Placeholder> PendingLink::take(const Choice& is_chosen) {
  std::vector<Placeholder> taken;
  std::vector<Placeholder> kept;
  std::ranges::partition_copy(placeholders, std::back_inserter(taken), std::back_inserter(kept),
                              is_chosen);
  placeholders = std::move(kept);
  return taken;
}

void PendingLink::leave_out(const Choice& is_chosen) {
  for (const Placeholder& placeholder : take(is_chosen)) {
    std::erase(command, placeholder.path);
    m_has_left_out = true;
    write_event(journal_of(placeholder.caller), {{"left out", placeholder.source}});
  }
}

bool PendingLink::compile(const Choice& is_chosen) {
  const std::vector<Placeholder> chosen = take(is_chosen);
  Placeholders alone = transformed(chosen, [](const Placeholder& each) { return &each; });
  std::ranges::partition(alone, &Placeholder::is_cuda);  // These take longest.

  refuse_changed(alone);

  // What a merged object must define is known only if all other objects are.
  const bool may_merge = placeholders.empty() && !m_has_left_out && !has_failed();
  std::list<MergeableFiles> sets;
  std::vector<Group> groups;
  std::vector<const SourceFile*> sources(command.size());
  for (const Placeholders& set :
       may_merge ? sets_of_equal_flags(chosen) : std::vector<Placeholders>()) {
    MergeableFiles& files = sets.emplace_back(m_builder, m_session, set);
    for (const SourceFiles& group : files.choose_groups()) {
      remove_all(alone, files.placeholders_of(group));
      groups.push_back({&files, group});
    }
    for (size_t index = 0; index < command.size(); ++index) {
      sources[index] = sources[index] != nullptr ? sources[index] : files.file_of(command[index]);
    }
  }
  compile_groups(groups, alone);
  for (Faults faults; !has_failed() && !(faults = faults_of(groups, sources)).empty();) {
    compile_groups(groups, split_groups(groups, faults));
  }
  put_merged_objects(groups);
  return !has_failed();
}

// The build will be run again for them, so nothing is compiled before that.
void PendingLink::refuse_changed(const Placeholders& files) {
  for (const Placeholder* file : files) {
    try {
      file->require_unchanged({});
    } catch (const Error& error) {
      put_object(*file,
                 {.status = 1, .messages = fmt::format("opkiln: error: {}\n", error.what())});
    }
  }
}

// Leaves only groups that have an object.
void PendingLink::compile_groups(std::vector<Group>& groups, const Placeholders& alone) {
  std::vector<std::function<void()>> jobs;
  Placeholders grouped;
  for (Group& group : groups) {
    if (!group.object) {
      append(grouped, group.set->placeholders_of(group.files));
      report_queued(group.set->placeholders_of(group.files));
      jobs.emplace_back([this, &group] {
        group.object = has_failed() ? std::nullopt : group.set->compile(group.files);
      });
    }
  }
  compile_at_once(alone, jobs);
  std::erase_if(groups, [](const Group& group) { return !group.object; });
  for (Group& group : groups) {
    group.files = group.object->source->files;
    remove_all(grouped, group.object->members);
  }
  compile_at_once(grouped);
}

// `sources` has one for each word of the command, or null.
Faults PendingLink::faults_of(const std::vector<Group>& groups,
                              const std::vector<const SourceFile*>& sources) const {
  std::vector<LinkInput> inputs;
  for (size_t index = 1; index < command.size() && !groups.empty(); ++index) {
    const auto group = std::ranges::find_if(
        groups, [&](const Group& it) { return std::ranges::count(it.files, sources[index]) > 0; });
    const std::string path = absolute(command[index], m_session.caller.directory);
    if (group != groups.end()) {
      inputs.push_back({group->object->path, sources[index], group->object->source.get()});
    } else if ((path.ends_with(".o") || path.ends_with(".a")) && is_present(path) &&
               command[index - 1] != "-o") {
      inputs.push_back({path, sources[index]});
    }
  }
  return faults_of_link(inputs);
}

// The files at fault may still go together, and so may the others. Gives those that are left alone.
Placeholders PendingLink::split_groups(std::vector<Group>& groups, const Faults& faults) {
  Placeholders alone;
  for (Group& group : std::exchange(groups, {})) {
    const auto is_at_fault = [&](const SourceFile* file) { return faults.contains(file); };
    const SourceFiles at_fault = filtered(group.files, is_at_fault);
    if (at_fault.empty()) {
      groups.push_back(std::move(group));
      continue;
    }
    for (const Placeholder* member : group.object->members) {
      write_event(journal_of(member->caller), {{"again", member->source}});
    }
    for (const SourceFile* file : at_fault) {
      group.set->note_apart(file->path, faults.at(file));
    }
    for (const SourceFiles& part : {at_fault, filtered(group.files, std::not_fn(is_at_fault))}) {
      if (part.size() > 1 && part != group.files) {
        groups.push_back({group.set, part});
      } else {
        append(alone, group.set->placeholders_of(part));
      }
    }
  }
  return alone;
}

bool PendingLink::has_failed() {
  const std::lock_guard lock(m_mutex);
  return said.status != 0;
}

void PendingLink::compile_at_once(const Placeholders& files,
                                  std::vector<std::function<void()>> jobs) {
  for (const Placeholder* file : files) {
    report_queued({file});
    jobs.emplace_back([this, file] { compile_alone(*file); });
  }
  parallel_for(jobs.size(), m_session.useful_width(), [&](size_t index) { jobs[index](); });
}

void PendingLink::put_merged_objects(const std::vector<Group>& groups) {
  for (const Group& group : groups) {
    const MergedObject& object = *group.object;
    group.set->remember(group.files);
    std::ranges::replace(command, object.members[0]->path, object.path);
    for (const Placeholder* member : object.members) {
      std::erase(command, member->path);
    }
    said.messages += object.messages;
  }
}

void PendingLink::compile_alone(const Placeholder& placeholder) {
  if (has_failed()) {
    return;
  }
  put_object(placeholder, compile_placeholder(m_builder, placeholder.session_from(m_session),
                                              placeholder, m_run));
}

void PendingLink::put_object(const Placeholder& placeholder, const client::CompileReply& reply) {
  const std::string object = new_file(name_of(placeholder.source) + ".o");
  if (reply.status != 0) {
    placeholder.mark("failed", reply.messages);
  } else {
    write_file(object, object_in(reply));
  }
  const std::lock_guard lock(m_mutex);
  std::ranges::replace(command, placeholder.path, object);
  said.status = said.status != 0 ? said.status : reply.status;
  said.printed += reply.printed;
  said.messages += reply.messages;
}

}  // namespace opkiln::daemon
