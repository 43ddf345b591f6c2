#include "daemon/cuda/file_memo.hpp"

#include <fmt/core.h>
#include <sys/stat.h>

#include <cstdlib>
#include <ctime>

namespace opkiln::daemon {

std::optional<std::string> settled_state(const std::vector<std::string>& paths) {
  constexpr std::time_t k_coarsest_tick = 2;
  std::string state;
  for (const std::string& path : paths) {
    struct stat status{};
    if (stat(path.c_str(), &status) == 0 &&
        std::abs(std::time(nullptr) - status.st_ctime) < k_coarsest_tick) {
      return std::nullopt;
    }
    state += fmt::format("{} {} {} {}.{};", status.st_dev, status.st_ino, status.st_size,
                         status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
  }
  return state;
}

}  // namespace opkiln::daemon
