// Turns what a compiler read into a record's inputs, unless files changed under it.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "daemon/inputs/include_walk.hpp"

namespace opkiln::daemon {

struct TrackedInputs {
  std::vector<Input> inputs;
  std::string unrepeatable;  // Why the build must not be stored; else empty.
};

// Make one before the compiler starts.
class InputWatch {
 public:
  // `roots` are the user's, without the toolchain's.
  InputWatch(const Roots& roots, std::vector<Source> sources,
             const std::vector<std::string>& defines = {});

  // `files_read` are absolute, and leave out the sources themselves.
  TrackedInputs finish(const Roots& all_roots, const std::vector<std::string>& files_read) const;

 private:
  std::vector<Source> m_sources;
  std::map<std::string, FileStamp> m_stamps_before;
  std::string m_untrackable_define;
  std::int64_t m_start_ns;
};

// The prerequisites in a compiler's -MD file, made absolute.
std::vector<std::string> parse_depfile(std::string_view text, const std::string& directory);

}  // namespace opkiln::daemon
