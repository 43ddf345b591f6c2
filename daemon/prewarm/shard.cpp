#include "daemon/prewarm/shard.hpp"

#include <unistd.h>

#include <charconv>

namespace opkiln::daemon {
namespace {

// Slurm numbers its batch, extern and interactive steps from here on.
constexpr std::uint32_t k_first_special_step = 0xFFFFFFF0;

std::optional<std::uint32_t> whole_number(std::string_view text) {
  std::uint32_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  const bool is_whole = error == std::errc() && end == text.data() + text.size();
  return is_whole ? std::optional(number) : std::nullopt;
}

}  // namespace

std::uint32_t Shard::builder_of(std::uint64_t ticket, int stalls) const {
  if (count == 1 || stalls > 1) {
    return index;
  }
  const std::uint64_t steps = stalls == 0 ? 0 : 1 + ticket / count % (count - 1);
  return (ticket + steps) % count;
}

std::optional<Shard> parse_shard(std::string_view text) {
  const size_t slash = text.find('/');
  const auto index = whole_number(text.substr(0, slash));
  const auto count = slash == text.npos ? std::nullopt : whole_number(text.substr(slash + 1));
  return index && count && *index < *count ? std::optional(Shard{*index, *count}) : std::nullopt;
}

std::optional<Shard> slurm_shard(const Environment& environment) {
  const auto value = [&](std::string_view name) {
    return variable(environment, name).value_or("");
  };
  if (whole_number(value("SLURM_STEP_ID")).value_or(k_first_special_step) >= k_first_special_step) {
    return std::nullopt;
  }
  // A command typed in the shell of `srun --pty` runs in that one task alone.
  if (!value("SLURM_PTY_PORT").empty() && value("SLURM_TASK_PID") != std::to_string(getpid())) {
    return std::nullopt;
  }
  return parse_shard(value("SLURM_PROCID") + "/" + value("SLURM_STEP_NUM_TASKS"));
}

}  // namespace opkiln::daemon
