// A table of a TOML file that people write. Every complaint names the file and the line.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace opkiln::inline base {

class TomlTable {
 public:
  static TomlTable read(const std::string& path);
  static TomlTable parse(std::string_view text, const std::string& path);

  // Refuses any other key, and names the nearest of these.
  void allow_only(const std::vector<std::string>& keys) const;

  // A missing key gives nothing; a key of another type is refused.
  std::optional<std::string> text(const std::string& key) const;
  std::optional<std::string> scalar(const std::string& key) const;  // Booleans give "1" and "0".
  std::vector<std::string> texts(const std::string& key) const;
  std::map<std::string, std::string> scalars(const std::string& key) const;
  std::vector<TomlTable> tables(const std::string& key) const;

  bool has(const std::string& key) const;
  [[noreturn]] void refuse(const std::string& key, const std::string& complaint) const;

 private:
  struct State;
  explicit TomlTable(std::shared_ptr<const State> state) : m_state(std::move(state)) {}

  std::shared_ptr<const State> m_state;
};

}  // namespace opkiln::inline base
