// A remote job's files in a folder of the node, which stands for their `base`.
#pragma once

#include "daemon/compile/remote.hpp"

namespace opkiln::daemon {

class UnpackedJob {
 public:
  UnpackedJob(const RemoteJob& job, std::string folder);

  // With its paths leading into the folder.
  CompileUnit unit() const;
  Environment environment(Environment senders) const;

  // With the paths that the sender knows.
  cache::Record senders_record(cache::Record record) const;

 private:
  std::string moved(const std::string& path) const;
  std::string with_moved_paths(const std::string& word) const;
  Words moved_flags() const;
  std::string moved_back(std::string text) const;

  const RemoteJob& m_job;
  std::string m_folder;
};

}  // namespace opkiln::daemon
