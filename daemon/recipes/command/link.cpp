#include "daemon/recipes/command/link.hpp"

#include "base/file.hpp"
#include "base/parallel_for.hpp"
#include "client/protocol/limits.hpp"
#include "daemon/recipes/command/command.hpp"
#include "daemon/recipes/command/journal.hpp"

namespace opkiln::daemon {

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
    write_event(journal_of(placeholder.caller), {{"left out", placeholder.source}});
  }
}

bool PendingLink::compile(const Choice& is_chosen) {
  std::vector<Placeholder> chosen = take(is_chosen);
  std::ranges::partition(chosen, &Placeholder::is_cuda);  // These take longest.
  parallel_for(chosen.size(), m_session.useful_width(),
               [&](size_t index) { compile_alone(chosen[index]); });
  return said.status == 0;
}

void PendingLink::compile_alone(const Placeholder& placeholder) {
  if (const std::lock_guard lock(m_mutex); said.status != 0) {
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
    write_file(object, reply.copies.empty() ? reply.files.begin()->second
                                            : client::read_output(reply.copies.begin()->second));
  }
  const std::lock_guard lock(m_mutex);
  std::ranges::replace(command, placeholder.path, object);
  said.status = said.status != 0 ? said.status : reply.status;
  said.printed += reply.printed;
  said.messages += reply.messages;
}

}  // namespace opkiln::daemon
