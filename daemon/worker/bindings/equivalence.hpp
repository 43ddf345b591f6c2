// Refuses an object that may not act as g++'s would, or not link with those of g++ and nvcc.
#pragma once

#include <clang/CodeGen/ModuleBuilder.h>

#include "daemon/worker/bindings/scope.hpp"

namespace opkiln::daemon {

// It looks at what is in the module before that is optimised, so unused code does not count.
void check_equivalence(clang::CodeGenerator& generator, SourceScope& scope);

// Of a declaration at the top of one of the source's files.
void check_declaration(const clang::Decl& declaration, SourceScope& scope);

}  // namespace opkiln::daemon
