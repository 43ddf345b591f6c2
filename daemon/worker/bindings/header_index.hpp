// What the preprocessor did for the precompiled header. It tells which part of that header a source
// would have included by itself, and which macros could have changed that part.
#pragma once

#include <clang/Lex/Preprocessor.h>

#include "daemon/compile/worker_job.hpp"

namespace opkiln::daemon {

using FileNumber = std::uint16_t;

struct HeaderIndex {
  // In place of a file: the name was first met in its own #define, and was never undefined.
  static constexpr FileNumber k_self_defined = 0xffff;

  WorkerSource source;  // Clang wants to find it again.
  Words files;
  std::vector<std::vector<FileNumber>> includes;  // Of each file.
  std::vector<Directive> header_tests;
  std::string predefined;  // Clang's own macros, as lines.
  std::string mentions;    // Sorted numbers of 8 bytes: a name's hash, and a file that has it.

  // In the files' active branches, or in what their macros expand to.
  std::vector<FileNumber> files_that_mention(llvm::StringRef name) const;

  OPKILN_FIELDS(source, files, includes, header_tests, predefined, mentions)
};

// `index` is whole once the main file has ended.
void record_index(clang::Preprocessor& preprocessor, HeaderIndex& index);

}  // namespace opkiln::daemon
