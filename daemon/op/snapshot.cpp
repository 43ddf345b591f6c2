#include "daemon/op/snapshot.hpp"

#include <algorithm>
#include <filesystem>
#include <set>

#include "client/error.hpp"
#include "client/packing.hpp"
#include "daemon/files.hpp"

namespace opkiln::daemon {

OPKILN_PACKED(Snapshot, it.identity, it.files, it.sources, it.include_dirs, it.forced_includes)
OPKILN_PACKED(DeviceSources, it.name, it.built_in, it.needs_nvcc, it.flags, it.defines, it.snapshot,
              it.spec, it.directory)

namespace {

namespace fs = std::filesystem;

constexpr const char* k_op_header_dir = "opkiln-include";

fs::path tidy(const std::string& path) { return fs::path(path).lexically_normal(); }

// The deepest folder that holds all of the user's files.
class Layout {
 public:
  explicit Layout(const SourceSet& set)
      : m_roots(set.roots), m_top(tidy(set.roots.front().prefix())) {}

  void cover(const Place& place) {
    if (!is_op_header(place)) {
      cover_path(tidy(place.path(m_roots)));
      cover_path(tidy(place.root == Place::k_absolute ? place.name
                                                      : Place{place.root, "x"}.path(m_roots)));
    }
  }

  std::string name(const Place& place) const {
    return is_op_header(place) ? fs::path(k_op_header_dir) / place.name
                               : tidy(place.path(m_roots)).lexically_relative(m_top);
  }

 private:
  bool is_op_header(const Place& place) const { return place.root + 1U == m_roots.size(); }

  void cover_path(const fs::path& file) {
    while (*file.lexically_relative(m_top).begin() == "..") {
      m_top = m_top.parent_path();
    }
  }

  const Roots& m_roots;
  fs::path m_top;
};

}  // namespace

Snapshot take_snapshot(const SourceSet& set, const std::vector<Input>& inputs,
                       std::string& unrepeatable) {
  std::vector<Input> headers;
  std::ranges::copy_if(inputs, std::back_inserter(headers),
                       [](const Input& input) { return input.state == Input::file; });
  std::vector<Place> forced;
  for (const std::string& header : set.options.forced_includes) {
    forced.push_back({.name = header});
  }
  Layout layout(set);
  std::ranges::for_each(set.sources, [&](const Source& source) { layout.cover(source.place); });
  std::ranges::for_each(headers, [&](const Input& header) { layout.cover(header.place); });

  Snapshot snapshot{
      .identity = cache::Digest::of(set.key("snapshot").text() + encode_inputs(headers)).hex()};
  std::set<std::uint16_t> used_roots;
  for (const Input& header : headers) {
    const std::string path = header.place.path(set.roots);
    std::string& text = snapshot.files[layout.name(header.place)] = read_source(path);
    if (cache::Digest::of(text) != header.digest) {
      unrepeatable = path + " changed while it was compiled";
    }
    used_roots.insert(header.place.root);
  }
  for (const Source& source : set.sources) {
    snapshot.files[snapshot.sources.emplace_back(layout.name(source.place))] = source.text;
  }
  for (const std::uint16_t root : used_roots) {
    if (root != Place::k_absolute && set.roots[root].role != Root::source) {
      snapshot.include_dirs.push_back(layout.name({root, ""}));
    }
  }
  for (const Place& header : forced) {
    snapshot.forced_includes.push_back(header.name.starts_with('/') ? layout.name(header)
                                                                    : header.name);
  }
  return snapshot;
}

void unpack_snapshot(const Snapshot& snapshot, const std::string& folder) {
  for (const auto& [name, text] : snapshot.files) {
    if (name.empty() || fs::path(name).is_absolute() || *tidy(name).begin() == "..") {
      client::fail("the stored sources name a file outside themselves: {}. Run `opkiln verify`.",
                   name);
    }
    write_file(folder + "/" + name, without_byte_order_mark(text));
  }
}

std::string encode(const Snapshot& snapshot) { return client::write_packed(snapshot); }
std::string encode(const DeviceSources& sources) { return client::write_packed(sources); }
Snapshot decode_snapshot(std::string_view bytes) { return client::unpack<Snapshot>(bytes); }
DeviceSources decode_device_sources(std::string_view bytes) {
  return client::unpack<DeviceSources>(bytes);
}

}  // namespace opkiln::daemon
