// Spares a warm load the stat of thousands of headers, as torch's are, where the kernel can vouch
// for them: inotify reports every write to a file, by whatever link, before the write returns, and
// a folder's stamp covers the names in it. Symbolic links, file systems that other machines can
// write, and whatever exceeds our share of watches are checked one by one.
// With stat alone, a warm load of an extension takes six times as long, and no less than torch's.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

namespace opkiln::daemon {

using InputCheck = std::function<std::optional<std::string>(std::string_view inputs)>;

// What `check` says of encoded `inputs`, which are all under `folder`. Thread-safe.
std::optional<std::string> check_unless_quiet(std::string_view inputs, const std::string& folder,
                                              const InputCheck& check);

}  // namespace opkiln::daemon
