// Lets a node that has the sender's compilers at other paths run the sender's job.
#pragma once

#include "daemon/compile/remote.hpp"

namespace opkiln::daemon {

class Relocation {
 public:
  // Looks for compilers with the job's fingerprint where the sender has them, and then wherever
  // this machine keeps its own. The job and the session are changed to use those that it finds.
  static std::optional<Relocation> find(Session& session, RemoteJob& job);

  // Has the record name the sender's include folders in place of the node's.
  void restore(cache::Record& record, const CompileUnit& unit) const;

 private:
  // Folders, each with a slash at its end.
  using FolderMap = std::map<std::string, std::string>;

  static std::optional<Relocation> between(const Session& session, const RemoteJob& job,
                                           Toolchain found);
  void apply(RemoteJob& job, const Toolchain& found) const;
  Words flags_for(const CompileUnit& unit, const Toolchain& found) const;
  Words maps_to_sender(bool is_nvcc) const;

  FolderMap m_to_node;
  FolderMap m_to_sender;
};

}  // namespace opkiln::daemon
