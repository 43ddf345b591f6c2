// A unit with all that it may read outside its toolchain, and how a node lays that out.
#pragma once

#include "daemon/compile/unit.hpp"

namespace opkiln::daemon {

struct RemoteJob {
  // The files of an image are those in its `scratch` folder.
  static RemoteJob of(const CompileUnit& unit, const ScratchDir& scratch);

  CompileUnit unit;
  std::string base;  // The folder that holds all the files. Empty stands for "/".
  std::map<std::string, std::string> files;
  Words folders;
  // Include folders that are the toolchain's under another name, with their real paths.
  std::map<std::string, std::string> aliases;

  OPKILN_FIELDS(unit, base, files, folders, aliases)
};

// A parcel's files in a folder of this machine, which stands for their `base`.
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
