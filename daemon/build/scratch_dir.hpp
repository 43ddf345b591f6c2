#pragma once

#include "base/descriptor.hpp"
#include "client/protocol/caller.hpp"

namespace opkiln::daemon {

// A private folder for one build, which is removed with this object. If the process is killed, the
// next build removes it.
class ScratchDir {
 public:
  explicit ScratchDir(const client::Caller& caller);
  ScratchDir(const ScratchDir&) = delete;
  ScratchDir& operator=(const ScratchDir&) = delete;
  ~ScratchDir();

  const std::string& path() const { return m_path; }
  std::string operator/(std::string_view name) const { return m_path + "/" + std::string(name); }

 private:
  std::string m_path;
  Descriptor m_lock;  // Shows that the folder is in use.
};

}  // namespace opkiln::daemon
