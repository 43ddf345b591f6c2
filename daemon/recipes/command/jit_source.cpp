#include "daemon/recipes/command/jit_source.hpp"

#include <filesystem>

#include "base/file.hpp"
#include "client/protocol/jits.hpp"
#include "client/protocol/launchers.hpp"
#include "daemon/recipes/jit/absent_compilers.hpp"

namespace opkiln::daemon {
namespace {

constexpr std::uint16_t k_site_root = RootedPath::k_absolute - 1;
constexpr std::string_view k_whole_include = "#include \"/";

// A serving image has Python, but seldom its headers.
bool holds_pythons_headers(const Root& root) { return name_of(root.path).starts_with("python3"); }

std::string site_folder_named_in(const std::string& text) {
  for (size_t at = 0; (at = text.find(k_whole_include, at)) != text.npos; ++at) {
    const size_t start = at + k_whole_include.size() - 1;
    const std::string site =
        client::site_folder_of(text.substr(start, text.find_first_of("\"\n", start) - start));
    if (!site.empty()) {
      return site;
    }
  }
  return "";
}

// gcc reports a system header by its real path, which a toolkit's view only links to.
RootedPath within_roots(const std::string& path, const Roots& roots) {
  const std::string real = real_path(path);
  for (size_t slash = 0; !real.empty() && (slash = path.find('/', slash + 1)) != path.npos;) {
    for (size_t index = 0; index < roots.size(); ++index) {
      RootedPath place{static_cast<std::uint16_t>(index), path.substr(slash + 1)};
      if (is_present(place.path(roots)) && real_path(place.path(roots)) == real) {
        return place;
      }
    }
  }
  return {.name = path};
}

}  // namespace

bool lacks_toolchain(const Words& command) {
  return !command.at(0).starts_with('/') || std::ranges::any_of(command, [](auto& word) {
    const size_t name = word.find(client::k_launcher_folders);
    if (name == word.npos) {
      return false;
    }
    const size_t start = word.find('/');
    const size_t end = word.find('/', name + client::k_launcher_folders.size());
    return std::filesystem::is_symlink(word.substr(start, end - start) + "/absent/nvcc");
  });
}

bool needs_real_folders(const CommandLine& line) {
  return std::ranges::any_of(parse_flags(line.options, line.dialect), [&](const Flag& flag) {
    return flag.name == "-G" || (flag.name == "-g" && flag.words[0] != "-g0") ||
           (flag.name == "-lineinfo" && line.jit != "tilelang");
  });
}

JitSource::JitSource(const CompileUnit& unit)
    : m_unit(unit),
      m_site(site_folder_named_in(unit.set.sources.at(0).text)),
      m_is_toolchains(transformed(unit.set.roots, [](const Root& root) {
        return contains(root.path, client::k_launcher_folders) || holds_pythons_headers(root);
      })) {}

RequestKey JitSource::key(const CommandLine& line, const client::Caller& caller) const {
  SourceSet set = m_unit.set;
  if (!m_site.empty()) {
    replace_all(set.sources[0].text, "#include \"" + m_site, "#include \"<packages>/");
  }
  RequestKey key = set.key("jit command");
  key.add("language", line.language);
  key.add("driver", line.dialect == Dialect::nvcc ? "nvcc" : "host");
  key.add("Python", transformed(filtered(set.roots, holds_pythons_headers),
                                [](const Root& root) { return name_of(root.path); }));
  add_platform_to(key, caller);
  return key;
}

void JitSource::make_portable(cache::Record& record) const {
  std::vector<Input> inputs = decode_inputs(record.inputs);
  const Roots roots = m_unit.all_roots();
  for (Input& input : inputs) {
    RootedPath& place = input.place;
    if (place.root == RootedPath::k_absolute) {
      place = !m_site.empty() && place.name.starts_with(m_site)
                  ? RootedPath{k_site_root, place.name.substr(m_site.size())}
                  : within_roots(place.name, roots);
    }
  }
  record.inputs = tidy_inputs(encode_inputs(inputs));
}

bool JitSource::is_toolchains(const Input& input) const {
  const std::uint16_t root = input.place.root;
  return root < k_site_root && (root >= m_is_toolchains.size() || m_is_toolchains[root]);
}

cache::Record JitSource::as_seen_here(cache::Record record, bool has_toolchain) const {
  if (has_toolchain && m_site.empty()) {
    return record;
  }
  std::vector<Input> inputs = decode_inputs(record.inputs);
  std::erase_if(inputs, [&](const Input& it) { return !has_toolchain && is_toolchains(it); });
  for (Input& input : inputs) {
    if (input.place.root == k_site_root) {
      input.place = {.name = m_site + input.place.name};
    }
  }
  record.inputs = encode_inputs(inputs);
  return record;
}

cache::Digest JitSource::identity_of(const cache::Record& record) const {
  const auto is_own_file = [&](auto& it) { return it.state == Input::file && !is_toolchains(it); };
  return cache::Digest::of(record.key.hex() +
                           encode_inputs(filtered(decode_inputs(record.inputs), is_own_file)));
}

}  // namespace opkiln::daemon
