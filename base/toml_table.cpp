#include "base/toml_table.hpp"

#define TOML_ENABLE_FORMATTERS 0
#include <toml++/toml.h>

#include <algorithm>

#include "base/error.hpp"
#include "base/file.hpp"
#include "base/text.hpp"

namespace opkiln::inline base {

struct TomlTable::State {
  std::string path;
  std::shared_ptr<const toml::table> table;
};

namespace {

std::optional<std::string> spell_scalar(const toml::node& node) {
  if (const auto* text = node.as_string()) {
    return text->get();
  }
  if (const auto* truth = node.as_boolean()) {
    return truth->get() ? "1" : "0";
  }
  if (const auto* integer = node.as_integer()) {
    return std::to_string(integer->get());
  }
  if (const auto* real = node.as_floating_point()) {
    return fmt::format("{:#}", real->get());
  }
  return std::nullopt;
}

}  // namespace

TomlTable TomlTable::read(const std::string& path) {
  return parse(read_file(path, {std::uint64_t{1} << 30, "a TOML file. Split it."}), path);
}

TomlTable TomlTable::parse(std::string_view text, const std::string& path) try {
  return TomlTable(
      std::make_shared<State>(State{path, std::make_shared<toml::table>(toml::parse(text, path))}));
} catch (const toml::parse_error& error) {
  fail("{}:{}: {}", path, error.source().begin.line, error.description());
}

void TomlTable::allow_only(const std::vector<std::string>& keys) const {
  for (const auto& [key, value] : *m_state->table) {
    if (std::ranges::find(keys, key.str()) == keys.end()) {
      refuse(std::string(key.str()),
             fmt::format("is not a known key. The nearest is '{}'", nearest(key.str(), keys)));
    }
  }
}

std::optional<std::string> TomlTable::text(const std::string& key) const {
  if (has(key) && !m_state->table->get(key)->is_string()) {
    refuse(key, "must be a string in quotes");
  }
  return scalar(key);
}

std::optional<std::string> TomlTable::scalar(const std::string& key) const {
  if (!has(key)) {
    return std::nullopt;
  }
  auto spelled = spell_scalar(*m_state->table->get(key));
  if (!spelled) {
    refuse(key, "must be a string, a number, true or false");
  }
  return spelled;
}

std::vector<std::string> TomlTable::texts(const std::string& key) const {
  if (!has(key)) {
    return {};
  }
  const toml::array* list = m_state->table->get_as<toml::array>(key);
  if (list == nullptr || !(list->empty() || list->is_homogeneous<std::string>())) {
    refuse(key, R"(must be a list of strings, such as ["a", "b"])");
  }
  return transformed(*list, [](const toml::node& item) { return item.as_string()->get(); });
}

std::map<std::string, std::string> TomlTable::scalars(const std::string& key) const {
  if (!has(key)) {
    return {};
  }
  const toml::table* table = m_state->table->get_as<toml::table>(key);
  if (table == nullptr) {
    refuse(key, "must be a table, such as { N = 4 }");
  }
  const TomlTable inner(std::make_shared<State>(State{m_state->path, {m_state->table, table}}));
  std::map<std::string, std::string> items;
  for (const auto& [name, value] : *table) {
    items.emplace(name.str(), *inner.scalar(std::string(name.str())));
  }
  return items;
}

std::vector<TomlTable> TomlTable::tables(const std::string& key) const {
  if (!has(key)) {
    return {};
  }
  const toml::array* list = m_state->table->get_as<toml::array>(key);
  if (list == nullptr || !(list->empty() || list->is_array_of_tables())) {
    refuse(key, fmt::format("must be a list of tables, each headed [[{}]]", key));
  }
  return transformed(*list, [&](const toml::node& item) {
    return TomlTable(
        std::make_shared<State>(State{m_state->path, {m_state->table, item.as_table()}}));
  });
}

bool TomlTable::has(const std::string& key) const { return m_state->table->contains(key); }

void TomlTable::refuse(const std::string& key, const std::string& complaint) const {
  const toml::node& place = has(key) ? *m_state->table->get(key) : *m_state->table;
  fail("{}:{}: '{}' {}.", m_state->path, place.source().begin.line, key, complaint);
}

}  // namespace opkiln::inline base
