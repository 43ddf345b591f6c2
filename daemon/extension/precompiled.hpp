// torch's headers, precompiled once for every extension that has the same flags.
//
// They come to hundreds of megabytes that the compiler maps, so they are files in the store's
// folder `pch`. Their records say which file, and what was read for it.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "daemon/build/scratch_dir.hpp"
#include "daemon/extension/job.hpp"

namespace opkiln::daemon {

class PrecompiledHeader {
 public:
  // Nothing where one could change what the unit means, or none can be built or kept.
  static std::optional<PrecompiledHeader> obtain(const ExtensionJob& job,
                                                 const ExtensionUnit& unit);

  // Flags that include it. Should its file have gone, they include the header itself.
  Words arguments(const ScratchDir& scratch) const;

  Words files_read() const;
  bool is_current() const { return !first_change(m_entry.record->inputs, m_roots); }

  // For one that the compiler chokes on.
  void discard() const;

 private:
  cache::Entry m_entry;
  Roots m_roots;
  std::string m_text;
  std::string m_path;
};

// Removes the least recently used files.
void trim_precompiled(const std::string& store, std::uint64_t most_bytes);

}  // namespace opkiln::daemon
