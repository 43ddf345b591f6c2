// For the parts of the worker that have Clang actions of their own.
#pragma once

#include <clang/Frontend/FrontendAction.h>
#include <llvm/Support/VirtualFileSystem.h>

#include "daemon/worker/frontend.hpp"

namespace opkiln::daemon {

using FileSystemPointer = llvm::IntrusiveRefCntPtr<llvm::vfs::FileSystem>;

// Adds the errors and warnings to `result`.
void run_action(std::unique_ptr<clang::FrontendAction> action, const WorkerSource& source,
                Words arguments, FrontendResult& result,
                FileSystemPointer disk = llvm::vfs::getRealFileSystem());

}  // namespace opkiln::daemon
