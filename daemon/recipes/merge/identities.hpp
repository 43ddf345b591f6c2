// Works out what a file's names stand for, and which of them must keep their spelling.
#pragma once

#include "daemon/recipes/merge/source_file.hpp"

namespace opkiln::daemon {

// Fills in the file's names, context and identities, and the rest of its declarations.
void identify_names(SourceFile& file);

bool is_device_variable(const Declaration& variable);
bool is_immutable(const Declaration& variable);

}  // namespace opkiln::daemon
