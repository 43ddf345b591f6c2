// Whether the linker gives each file the functions that it would have got from separate objects.
//
// Of an inline function or a template's instance that several objects define, it takes the first,
// also where they differ. A suffix takes that choice from it, and a merged object changes the
// order.
#pragma once

#include "daemon/recipes/merge/merged_source.hpp"

namespace opkiln::daemon {

struct LinkInput {
  std::string path;                      // Of an object or an archive.
  const SourceFile* source = nullptr;    // Null if it has not been read.
  const MergedSource* merged = nullptr;  // Null unless other inputs have the same object.
};

// `inputs` are those of the plain link. A merged object stands where its first file does.
Faults faults_of_link(const std::vector<LinkInput>& inputs);

}  // namespace opkiln::daemon
