#include "daemon/recipes/command/link.hpp"

#include "base/file.hpp"
#include "base/parallel_for.hpp"
#include "daemon/recipes/command/command.hpp"
#include "daemon/recipes/command/journal.hpp"
#include "daemon/recipes/command/object.hpp"

namespace opkiln::daemon {
namespace {

void remove_all(Placeholders& files, const Placeholders& unwanted) {
  std::erase_if(files, [&](auto* file) { return std::ranges::count(unwanted, file) > 0; });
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

  // What a merged object must define is known only if all other objects are.
  const bool may_merge = placeholders.empty() && !m_has_left_out;
  std::list<MergeableFiles> sets;
  std::vector<std::function<void()>> jobs;
  std::vector<MergedObject> merged;
  Placeholders grouped;
  for (const Placeholders& set :
       may_merge ? sets_of_equal_flags(chosen) : std::vector<Placeholders>()) {
    MergeableFiles& files = sets.emplace_back(m_builder, m_session, set);
    for (const SourceFiles& group : files.choose_groups()) {
      append(grouped, files.placeholders_of(group));
      jobs.emplace_back([&, group] {
        if (auto object = has_failed() ? std::nullopt : files.compile(group)) {
          const std::lock_guard lock(m_mutex);
          merged.push_back(std::move(*object));
        }
      });
    }
  }
  remove_all(alone, grouped);
  compile_at_once(alone, jobs);

  for (const MergedObject& object : merged) {
    remove_all(grouped, object.members);
  }
  compile_at_once(grouped);
  put_merged_objects(std::move(merged));
  return !has_failed();
}

bool PendingLink::has_failed() {
  const std::lock_guard lock(m_mutex);
  return said.status != 0;
}

void PendingLink::compile_at_once(const Placeholders& files,
                                  std::vector<std::function<void()>> jobs) {
  for (const Placeholder* file : files) {
    jobs.emplace_back([this, file] { compile_alone(*file); });
  }
  parallel_for(jobs.size(), m_session.useful_width(), [&](size_t index) { jobs[index](); });
}

// A group that has renamed what another object needs is compiled apart after all.
void PendingLink::put_merged_objects(std::vector<MergedObject> objects) {
  const auto is_missed = [&](const MergedObject& object) {
    // To open a placeholder would void the build.
    const auto is_real = [&](auto& word) { return !placeholder_named(word, m_session.caller); };
    return is_missed_by(object,
                        filtered(command, is_real) + transformed(objects, &MergedObject::path),
                        m_session.caller.directory);
  };
  for (auto bad = objects.end();
       (bad = std::ranges::find_if(objects, is_missed)) != objects.end();) {
    for (const Placeholder* member : bad->members) {
      write_event(journal_of(member->caller), {{"started", member->source}, {"in", ""}});
    }
    compile_at_once(bad->members);
    objects.erase(bad);
  }
  for (const MergedObject& object : objects) {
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
    placeholder.mark("failed");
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
