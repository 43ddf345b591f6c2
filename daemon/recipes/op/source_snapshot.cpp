#include "daemon/recipes/op/source_snapshot.hpp"

#include <filesystem>
#include <set>

#include "client/protocol/limits.hpp"

namespace opkiln::daemon {

namespace {

namespace fs = std::filesystem;

constexpr const char* k_op_header_dir = "opkiln-include";

fs::path tidy(const std::string& path) { return fs::path(path).lexically_normal(); }

// The deepest folder that holds all of the user's files.
class Layout {
 public:
  explicit Layout(const SourceSet& set)
      : m_roots(set.roots), m_top(tidy(set.roots.front().prefix())) {}

  void cover(const RootedPath& place) {
    if (!is_op_header(place)) {
      cover_path(tidy(place.path(m_roots)));
      cover_path(tidy(place.root == RootedPath::k_absolute
                          ? place.name
                          : RootedPath{place.root, "x"}.path(m_roots)));
    }
  }

  std::string name(const RootedPath& place) const {
    return is_op_header(place) ? fs::path(k_op_header_dir) / place.name
                               : tidy(place.path(m_roots)).lexically_relative(m_top);
  }

 private:
  bool is_op_header(const RootedPath& place) const { return place.root + 1U == m_roots.size(); }

  void cover_path(const fs::path& file) {
    while (*file.lexically_relative(m_top).begin() == "..") {
      m_top = m_top.parent_path();
    }
  }

  const Roots& m_roots;
  fs::path m_top;
};

}  // namespace

SourceSnapshot take_snapshot(const SourceSet& set, const std::vector<Input>& inputs) {
  std::vector<Input> headers;
  std::ranges::copy_if(inputs, std::back_inserter(headers),
                       [](const Input& input) { return input.state == Input::file; });
  std::vector<RootedPath> forced;
  for (const std::string& header : set.options.forced_includes) {
    forced.push_back({.name = header});
  }
  Layout layout(set);
  std::ranges::for_each(set.sources, [&](const Source& source) { layout.cover(source.place); });
  std::ranges::for_each(headers, [&](const Input& header) { layout.cover(header.place); });

  SourceSnapshot snapshot;
  std::set<std::uint16_t> used_roots;
  for (Input& header : headers) {
    const std::string text = client::read_source(header.place.path(set.roots));
    header.digest = cache::Digest::of(text);
    snapshot.files[layout.name(header.place)] = text;
    used_roots.insert(header.place.root);
  }
  snapshot.identity = cache::Digest::of(set.key("snapshot").text() + encode_inputs(headers)).hex();
  for (const Source& source : set.sources) {
    snapshot.files[snapshot.sources.emplace_back(layout.name(source.place))] = source.text;
  }
  for (const std::uint16_t root : used_roots) {
    if (root != RootedPath::k_absolute && set.roots[root].role != Root::source) {
      snapshot.include_dirs.push_back(layout.name({root, ""}));
    }
  }
  for (const RootedPath& header : forced) {
    snapshot.forced_includes.push_back(header.name.starts_with('/') ? layout.name(header)
                                                                    : header.name);
  }
  return snapshot;
}

void unpack_snapshot(const SourceSnapshot& snapshot, const std::string& folder) {
  for (const auto& [name, text] : snapshot.files) {
    if (name.empty() || fs::path(name).is_absolute() || *tidy(name).begin() == "..") {
      fail("the op's sources name a file outside themselves: {}. Load it again.", name);
    }
    write_file(folder + "/" + name, without_byte_order_mark(text));
  }
}

}  // namespace opkiln::daemon
