#include "base/file.hpp"
#include "daemon/inputs/tracker.hpp"
#include "daemon/toolchain/options.hpp"

namespace opkiln::daemon {

RequestKey SourceSet::key(std::string_view kind) const {
  RequestKey key(kind);
  Words order;
  for (const Source& source : sources) {
    const std::string name =
        source.place.name +
        (source.place.root == 0 ? "" : fmt::format(" ({})", source.place.root + 1));
    key.add_content("source " + name, cache::Digest::of(source.text));
    order.push_back(name);
  }
  key.add("sources", order);
  std::string roles;
  std::ranges::transform(roots, std::back_inserter(roles), &Root::role);
  key.add("include path", roles);
  options.add_to(key);
  return key;
}

std::string SourceSet::folders() const {
  std::string text;
  for (const Root& root : roots) {
    text += root.path + '\0';
  }
  return text + join(options.library_dirs, ":");
}

std::string SourceSet::present_inputs() const {
  return encode_inputs(survey_includes(roots, sources, options.defines).inputs());
}

void SourceSet::give_depfile(std::string_view inputs, const Roots& their_roots) const {
  Words paths = transformed(sources, [&](auto& source) { return source.place.path(roots); });
  for (const auto& [place, state, digest] : decode_inputs(inputs)) {
    if (state == Input::file && (place.root < their_roots.size() || place.name.starts_with('/'))) {
      paths.push_back(place.path(their_roots));
    }
  }
  const std::string& target = options.depfile_target;
  write_file(options.depfile,
             format_depfile(target.empty() ? name_of(paths[0]) + ".o" : target, paths));
}

}  // namespace opkiln::daemon
