#include "daemon/compile/own_paths.hpp"

#include "daemon/inputs/tracker.hpp"

namespace opkiln::daemon {

bool uses_own_path(const SourceSet& set) {
  return survey_includes(set.roots, set.sources, set.options.defines).uses_own_path;
}

Words own_folders(const SourceSet& set) {
  Words folders;
  for (const Root& root : set.roots) {
    append(folders, root.skips_prescan ? Words{} : Words{root.path});
  }
  return folders;
}

}  // namespace opkiln::daemon
