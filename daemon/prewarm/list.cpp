#include "daemon/prewarm/list.hpp"

#include <algorithm>
#include <array>

#include "base/error.hpp"
#include "base/text.hpp"
#include "base/toml_table.hpp"
#include "cache/digest.hpp"
#include "client/protocol/arch.hpp"
#include "daemon/prewarm/list_text.hpp"

namespace opkiln::daemon {
namespace {

using TextTable = std::map<std::string, std::string>;

// One list of fields for each kind of entry serves both the reader and the writer.
void visit_fields(auto& visit, ListedOp& op) {
  visit("name", op.spec.op);
  visit("source", op.spec.source);
  visit("directory", op.directory);
  visit("defines", op.spec.defines);
  visit("include_dirs", op.spec.include_dirs);
  visit("flags", op.spec.flags);
  visit("kernels", op.kernels);
}

void visit_fields(auto& visit, client::ExtensionSpec& extension) {
  for_each_named_field(extension, visit);
}

void visit_fields(auto& visit, ListedPackage& package) {
  visit("name", package.name);
  visit("files", package.files);
}

void visit_fields(auto& visit, ListedJitRecord& record) {
  visit("name", record.name);
  visit("key", record.key);
  visit("id", record.id);
}

class FieldReader {
 public:
  explicit FieldReader(const TomlTable& table) : m_table(table) {}

  template <class Field>
  void operator()(const std::string& key, Field& field) {
    m_keys.push_back(key);
    if (m_table.has(key)) {
      read(key, field);
    }
  }

  // Reads the targets, and refuses any key that was not asked for.
  Targets finish(const Words& other_keys = {}) {
    Targets targets;
    for (const auto& [key, add] :
         {std::pair("arch", &Targets::add_archs), std::pair("cuda", &Targets::add_drivers),
          std::pair("cpu", &Targets::add_cpus)}) {
      Words words;
      (*this)(key, words);
      try {
        (targets.*add)(words);
      } catch (const Error& error) {
        const std::string_view why = error.what();
        m_table.refuse(key, fmt::format("is wrong: {}", why.substr(0, why.rfind('.'))));
      }
    }
    m_table.allow_only(m_keys + other_keys);
    return targets;
  }

 private:
  void read(const std::string& key, std::string& text) const {
    text = bytes_of_toml(*m_table.text(key));
  }
  void read(const std::string& key, std::optional<std::string>& text) const {
    read(key, text.emplace());
  }
  void read(const std::string& key, Words& texts) const {
    texts = transformed(m_table.texts(key), bytes_of_toml);
  }
  void read(const std::string& key, TextTable& table) const {
    for (const auto& [name, value] : m_table.scalars(key)) {
      table[bytes_of_toml(name)] = bytes_of_toml(value);
    }
  }

  const TomlTable& m_table;
  Words m_keys;
};

struct FieldWriter {
  void operator()(std::string_view key, const std::optional<std::string>& value) {
    if (value) {
      text += fmt::format("{} = {}\n", key, toml_string(*value));
    }
  }
  void operator()(std::string_view key, const std::string& value) {
    (*this)(key, value.empty() ? std::nullopt : std::optional(value));
  }
  void operator()(std::string_view key, const Words& values) {
    const Words strings = transformed(values, toml_string);
    text += strings.empty() ? "" : fmt::format("{} = [{}]\n", key, join(strings, ", "));
  }
  void operator()(std::string_view key, const TextTable& table) {
    Words pairs;
    for (const auto& [name, value] : table) {
      pairs.push_back(toml_string(name) + " = " + toml_string(value));
    }
    text += pairs.empty() ? "" : fmt::format("{} = {{ {} }}\n", key, join(pairs, ", "));
  }

  std::string text;
};

template <class What>
ListEntry read_entry(const TomlTable& table, const std::string& folder, const Targets& defaults) {
  What what;
  FieldReader reader(table);
  visit_fields(reader, what);
  const Targets targets = reader.finish().or_else(defaults);
  if (table.text("name").value_or("").empty()) {
    table.refuse("name", R"(must be given, as in name = "cpu_adam")");
  }
  if constexpr (requires { what.directory; }) {
    what.directory = absolute(what.directory, folder);
  }
  return {std::move(what), targets};
}

Targets read_top(const TomlTable& file) {
  if (file.scalar("version") != "1") {
    file.refuse("version", file.has("version")
                               ? "must be 1. A later version needs a later opkiln"
                               : "is missing. A list of ops starts with `version = 1`");
  }
  return FieldReader(file).finish({"version", "op", "extension", "package", "jit"});
}

}  // namespace

std::vector<ListEntry> read_list(const std::string& path) {
  const auto file = TomlTable::read(path);
  const Targets defaults = read_top(file);
  const std::string folder = parent_of(path);
  std::vector<ListEntry> entries;
  for (const TomlTable& table : file.tables("op")) {
    entries.push_back(read_entry<ListedOp>(table, folder, defaults));
  }
  for (const TomlTable& table : file.tables("extension")) {
    entries.push_back(read_entry<client::ExtensionSpec>(table, folder, defaults));
    auto& extension = std::get<client::ExtensionSpec>(entries.back().what);
    if (extension.sources.empty() || extension.torch_dir.empty()) {
      table.refuse(extension.sources.empty() ? "sources" : "torch_dir",
                   "is missing. Have OPKILN_RECORD write an extension's entry");
    }
    for (std::string& source : extension.sources) {
      source = extension.texts.contains(source) ? source : absolute(source, extension.directory);
    }
  }
  for (const TomlTable& table : file.tables("package")) {
    entries.push_back(read_entry<ListedPackage>(table, folder, defaults));
  }
  for (const TomlTable& table : file.tables("jit")) {
    entries.push_back(read_entry<ListedJitRecord>(table, folder, defaults));
    for (const char* name : {"key", "id"}) {
      if (!cache::Digest::from_hex(table.text(name).value_or(""))) {
        table.refuse(name, "must be 64 hexadecimal digits. Have OPKILN_RECORD write a JIT's entry");
      }
    }
  }
  return entries;
}

void require_list(std::string_view text, const std::string& path) {
  const size_t end = std::min({text.find("\n[[op]]"), text.find("\n[[extension]]"),
                               text.find("\n[[package]]"), text.find("\n[[jit]]")});
  read_top(TomlTable::parse(text.substr(0, end), path));
}

std::string_view list_heading() { return "# For `opkiln prewarm --file`.\nversion = 1\n\n"; }

std::string format_entry(const ListEntry& entry) {
  constexpr std::array k_headings{"[[op]]\n", "[[extension]]\n", "[[package]]\n", "[[jit]]\n"};
  FieldWriter writer{k_headings.at(entry.what.index())};
  std::visit([&](auto what) { visit_fields(writer, what); }, entry.what);
  writer("arch", transformed(entry.targets.archs, target_name));
  writer("cuda", transformed(entry.targets.drivers, cuda_version_name));
  writer("cpu", transformed(entry.targets.cpus, cpu_spelling));
  return writer.text + "\n";
}

}  // namespace opkiln::daemon
