#include "daemon/server/log.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <ctime>
#include <fstream>

#include "base/file_stamps.hpp"
#include "cache/local/folder.hpp"

namespace opkiln::daemon {

constexpr std::int64_t k_most_log_bytes = 1 << 20;

// Opened for each line, since the folder may be deleted and several daemons may share it.
void log_line(const std::string& store, const std::string& text) {
  const std::time_t now = std::time(nullptr);
  std::tm parts{};
  std::array<char, 32> time{};
  std::strftime(time.data(), time.size(), "%FT%TZ", gmtime_r(&now, &parts));
  const std::string line = fmt::format("{} [{}] {}\n", time.data(), getpid(), text);
  std::fputs(line.c_str(), stderr);
  try {
    cache::make_private_folder(store);
  } catch (const std::exception&) {
    // The store tells users of this. Whoever else can write there could have left a link.
    return;
  }
  const std::string path = store + "/daemon.log";
  if (file_stamp(path).value_or(FileStamp{}).size > k_most_log_bytes) {
    std::rename(path.c_str(), (path + ".old").c_str());
  }
  std::ofstream(path, std::ios::app) << line;
}

}  // namespace opkiln::daemon
