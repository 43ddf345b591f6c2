// A command that is given placeholders, which is nearly always a link. It compiles them first.
#pragma once

#include "daemon/build/builder.hpp"
#include "daemon/recipes/command/merging.hpp"

namespace opkiln::daemon {

class PendingLink {
 public:
  using Choice = std::function<bool(const Placeholder&)>;

  PendingLink(Builder& builder, const Session& session, const client::CompileSpec& spec);

  Words command;                          // With its response files expanded.
  std::vector<Placeholder> placeholders;  // Those that `command` still names, by their paths.
  client::CompileReply said;              // The compilers' messages, and the status of a failure.

  bool makes_shared_library() const;

  // Compiles them on all cores, and puts their objects in their places. False if one failed.
  // CUDA files are merged if these are the last, and none was left out.
  bool compile(const Choice& is_chosen);

  // Takes them out of the command.
  void leave_out(const Choice& is_chosen);

  // A new path, which lasts as long as the build.
  std::string new_file(const std::string& name) const;

 private:
  struct Group {
    MergeableFiles* set;
    SourceFiles files;
    std::optional<MergedObject> object;
  };

  std::vector<Placeholder> take(const Choice& is_chosen);
  bool has_failed();
  void compile_at_once(const Placeholders& files, std::vector<std::function<void()>> jobs = {});
  void refuse_changed(const Placeholders& files);
  void compile_groups(std::vector<Group>& groups, const Placeholders& alone);
  Faults faults_of(const std::vector<Group>& groups,
                   const std::vector<const SourceFile*>& sources) const;
  static Placeholders split_groups(std::vector<Group>& groups, const Faults& faults);
  void put_merged_objects(const std::vector<Group>& groups);
  void compile_alone(const Placeholder& placeholder);
  void put_object(const Placeholder& placeholder, const client::CompileReply& reply);

  Builder& m_builder;
  const Session& m_session;
  std::string m_run;
  bool m_has_left_out = false;
  std::mutex m_mutex;  // For `command` and `said`, during a compile.
};

}  // namespace opkiln::daemon
