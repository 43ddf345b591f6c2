#include "cache/team/aws_settings.hpp"

#include <array>
#include <memory>

#include "base/file_stamps.hpp"
#include "base/process.hpp"
#include "cache/team/remote.hpp"

namespace opkiln::cache {
namespace {

constexpr int k_botocore_refused = 3;  // The helper's exit status.

// Remote::of follows these by itself, which spares starting Python.
constexpr std::array k_simple_aws_variables{
    "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN",
    "AWS_REGION",        "AWS_DEFAULT_REGION",    "AWS_CA_BUNDLE",
    "AWS_ENDPOINT_URL",  "AWS_ENDPOINT_URL_S3",   "AWS_EC2_METADATA_DISABLED"};

struct BotocoreAnswer {
  std::mutex asking;
  std::optional<AwsSettings> settings;
  std::chrono::system_clock::time_point stale_at;  // Runs on while the machine sleeps.
};

Words aws_files(const Access& access) {
  const std::string home = variable(access.environment, "HOME").value_or("");
  const auto path = [&](const char* name, const char* usual) {
    const std::string named = variable(access.environment, name).value_or(usual);
    return absolute(named.starts_with("~/") ? home + named.substr(1) : named, access.directory);
  };
  return {path("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
          path("AWS_CONFIG_FILE", "~/.aws/config")};
}

bool has_aws_files(const Access& access) {
  return std::ranges::any_of(aws_files(access), [](auto& path) { return bool(file_stamp(path)); });
}

bool has_only_simple_variables(const Environment& environment) {
  return std::ranges::all_of(environment, [](const auto& entry) {
    return !entry.first.starts_with("AWS_") ||
           std::ranges::count(k_simple_aws_variables, entry.first) > 0;
  });
}

// Empty if no Python has botocore.
std::string run_aws_helper(const Access& access) {
  for (const Words& helper : access.aws_helpers) {
    if (find_program(helper[0], access.environment, access.directory).empty()) {
      continue;
    }
    Outcome outcome;
    try {
      outcome = run({helper + Words{split(access.remote, "/").at(1)}, access.environment,
                     folder_stamp(access.directory) ? access.directory : ""});
    } catch (const Error&) {
      fail<RemoteFault>("botocore gave no answer (try `aws sts get-caller-identity`)");
    }
    if (outcome.status == k_botocore_refused) {
      fail<RemoteFault>("botocore says: {}", rest_of_line(outcome.output, "\nerror: "));
    }
    if (outcome.status == 0) {
      return outcome.output;
    }
  }
  return "";
}

}  // namespace

std::optional<AwsSettings> ask_botocore(const Access& access) {
  const bool has_keys = variable(access.environment, "AWS_ACCESS_KEY_ID").has_value();
  if (has_keys && has_only_simple_variables(access.environment) && !has_aws_files(access)) {
    return std::nullopt;
  }
  static std::mutex mutex;
  static BoundedCache<std::string, std::shared_ptr<BotocoreAnswer>> answers(64);
  const std::string question = aws_settings_key(access);
  std::unique_lock lock(mutex);
  const auto answer = answers.find(question).value_or(std::make_shared<BotocoreAnswer>());
  answers.put(question, answer);
  lock.unlock();

  const std::lock_guard one_asks_for_all(answer->asking);
  const auto now = std::chrono::system_clock::now();
  if (now >= answer->stale_at) {
    const std::string said = run_aws_helper(access);
    if (said.empty() && !has_keys && has_aws_files(access)) {
      fail<RemoteFault>("AWS's files are read by botocore, and no Python here has it (install it)");
    }
    const auto field = [&](const char* name) {
      return rest_of_line(said, fmt::format("\n{}: ", name));
    };
    answer->settings.reset();
    if (!said.empty()) {
      answer->settings = {field("bucket_url"),   field("region"),     field("ca_file"),
                          field("method"),       field("access_key"), field("secret_key"),
                          field("session_token")};
    }
    answer->stale_at =
        now + std::chrono::seconds(said.empty() ? 60 : std::atol(field("seconds").c_str()));
  }
  return answer->settings;
}

std::string aws_settings_key(const Access& access) {
  Words parts = Words{access.remote} + aws_files(access);
  for (const auto& [name, value] : access.environment) {
    if (name.starts_with("AWS_") || name == "HOME") {
      append(parts, {name, value});
    }
  }
  for (const FileStamp& stamp : stamps_of(aws_files(access))) {
    parts.push_back(fmt::format("{} {} {}", stamp.inode, stamp.size, stamp.changed_ns));
  }
  return join(parts, "\n");
}

}  // namespace opkiln::cache
