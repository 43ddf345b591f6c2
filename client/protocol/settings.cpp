#include "client/protocol/settings.hpp"

#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>

#include "base/error.hpp"
#include "base/text.hpp"
#include "base/toml_table.hpp"
#include "client/protocol/folders.hpp"

namespace opkiln::client {
namespace {

constexpr double k_most_seconds = 1e8;

std::string in_capitals(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::toupper(c); });
  return text;
}

std::string variable_of(const std::string& key) { return "OPKILN_" + in_capitals(key); }

// Takes a number off the front of `text`; NaN if there is none.
double take_number(std::string_view& text) {
  double number = NAN;
  const char* end = std::from_chars(text.data(), text.data() + text.size(), number).ptr;
  text.remove_prefix(end - text.data());
  return number;
}

// One place that settings come from: a config.toml, or without one the environment.
class Origin {
 public:
  explicit Origin(const Caller& caller) : m_caller(caller), m_directory(caller.directory) {}
  Origin(const Caller& caller, const std::string& file)
      : m_caller(caller), m_directory(parent_of(file)), m_file(TomlTable::read(file)) {}

  void apply(Settings& settings) {
    path("cache_dir", settings.cache_dir);
    size("max_size", settings.max_size);
    path("base_cache", settings.base_cache);
    path("record", settings.record);
    seconds("compile_timeout", settings.compile_timeout);
    seconds("idle_timeout", settings.idle_timeout);
    seconds("remote_timeout", settings.remote_timeout);
    seconds("queue_timeout", settings.queue_timeout);
    text("executor", settings.executor);
    truth("no_compile", settings.no_compile);
    truth("verbose", settings.verbose);
    choice("cpu", settings.cpu, {"x86-64", "x86-64-v2", "x86-64-v3", "x86-64-v4", "armv8-a"});
    path("nvrtc", settings.nvrtc);
    program("nvcc", settings.nvcc);
    text("remote", settings.remote);
    text("remote_token", settings.remote_token);
    path("remote_ca", settings.remote_ca);
    path("signing_key", settings.signing_key);
    paths("trusted_keys", settings.trusted_keys);
    if (m_file) {
      m_file->allow_only(Settings::field_names());
    }
  }

 private:
  enum Type { k_text, k_scalar };

  std::optional<std::string> given(const std::string& key, Type type = k_text) {
    if (!m_file) {
      return variable(m_caller.environment, variable_of(key));
    }
    const auto value = type == k_text ? m_file->text(key) : m_file->scalar(key);
    return value == "" ? std::nullopt : value;
  }

  [[noreturn]] void refuse(const std::string& key, const std::string& value,
                           const std::string& wanted) const {
    const std::string complaint = fmt::format("is '{}', but must be {}", value, wanted);
    if (m_file) {
      m_file->refuse(key, complaint);
    }
    fail("{} {}.", variable_of(key), complaint);
  }

  std::string resolve(const std::string& value) const {
    const auto home = variable(m_caller.environment, "HOME");
    return absolute(home && value.starts_with("~/") ? *home + value.substr(1) : value, m_directory);
  }

  void text(const std::string& key, std::string& setting) {
    setting = given(key).value_or(setting);
  }

  void path(const std::string& key, std::string& setting) {
    if (const auto value = given(key)) {
      setting = resolve(*value);
    }
  }

  // A bare name is left for PATH.
  void program(const std::string& key, std::string& setting) {
    if (const auto value = given(key)) {
      setting = value->find('/') == std::string::npos ? *value : resolve(*value);
    }
  }

  void paths(const std::string& key, std::vector<std::string>& setting) {
    const auto values = m_file ? m_file->texts(key) : split(given(key).value_or(""), ":");
    if (!values.empty()) {
      setting = transformed(values, [&](auto& value) { return resolve(value); });
    }
  }

  void choice(const std::string& key, std::string& setting, const std::vector<std::string>& known) {
    if (const auto value = given(key)) {
      if (std::ranges::find(known, *value) == known.end()) {
        refuse(key, *value, "one of " + join(known, ", "));
      }
      setting = *value;
    }
  }

  void truth(const std::string& key, bool& setting) {
    if (const auto value = given(key, k_scalar)) {
      const std::string word = in_capitals(*value);
      setting = word == "1" || word == "TRUE" || word == "YES" || word == "ON";
      if (!setting && word != "0" && word != "FALSE" && word != "NO" && word != "OFF") {
        refuse(key, *value, "true or false, or 1 or 0");
      }
    }
  }

  void seconds(const std::string& key, Seconds& setting) {
    if (const auto value = given(key, k_scalar)) {
      std::string_view rest = *value;
      const double number = take_number(rest);
      if (!rest.empty() || !(number >= 0)) {
        refuse(key, *value, "a number of seconds, or 0 for no limit");
      }
      setting = Seconds(number == 0 ? k_most_seconds : std::min(number, k_most_seconds));
    }
  }

  void size(const std::string& key, std::uint64_t& setting) {
    if (const auto value = given(key, k_scalar)) {
      std::string_view rest = *value;
      double bytes = take_number(rest);
      std::string unit = in_capitals(join(split(rest, " "), ""));
      const size_t power =
          unit.empty() ? std::string::npos : std::string_view("KMGT").find(unit[0]);
      if (power != std::string::npos) {
        bytes = std::ldexp(bytes, 10 * static_cast<int>(power + 1));
        unit.erase(0, unit.substr(1).starts_with('I') ? 2 : 1);
      }
      if (!(unit.empty() || unit == "B") || !(bytes >= 1 && bytes < 1e18)) {
        refuse(key, *value, "a size such as 500M or 5G");
      }
      setting = static_cast<std::uint64_t>(bytes);
    }
  }

  const Caller& m_caller;
  std::string m_directory;
  std::optional<TomlTable> m_file;
};

}  // namespace

Settings read_settings(const Caller& caller) {
  Settings settings;
  for (const std::string& file : config_files(caller)) {
    if (access(file.c_str(), F_OK) == 0) {
      Origin(caller, file).apply(settings);
    }
  }
  Origin(caller).apply(settings);
  if (settings.cache_dir.empty() && settings.base_cache.empty()) {
    settings.base_cache = frozen_store_dir(caller);
  }
  settings.cache_dir = store_dir(caller, settings.cache_dir);
  settings.base_cache = own_part_of(settings.base_cache);
  return settings;
}

Words setting_variables() { return transformed(Settings::field_names(), variable_of); }

}  // namespace opkiln::client
