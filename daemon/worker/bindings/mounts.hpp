// The disk, with some folders also under the names of mount_point().
#pragma once

#include <llvm/Support/VirtualFileSystem.h>

#include "daemon/compile/bindings_job.hpp"

namespace opkiln::daemon {

class Mounts : public llvm::vfs::ProxyFileSystem {
 public:
  explicit Mounts(Words folders)
      : ProxyFileSystem(llvm::vfs::getRealFileSystem()), m_folders(std::move(folders)) {}

  std::string on_disk(const std::string& path) const {
    llvm::StringRef rest = path;
    size_t number = 0;
    const bool is_mounted = rest.consume_front(k_mounts) && !rest.consumeInteger(10, number) &&
                            number < m_folders.size();
    return is_mounted ? m_folders[number] + rest.str() : path;
  }

  llvm::ErrorOr<llvm::vfs::Status> status(const llvm::Twine& path) override {
    auto found = ProxyFileSystem::status(on_disk(path.str()));
    return found ? llvm::vfs::Status::copyWithNewName(*found, path) : found;
  }

  bool exists(const llvm::Twine& path) override { return static_cast<bool>(status(path)); }

  llvm::ErrorOr<std::unique_ptr<llvm::vfs::File>> openFileForRead(
      const llvm::Twine& path) override {
    return llvm::vfs::File::getWithPath(ProxyFileSystem::openFileForRead(on_disk(path.str())),
                                        path);
  }

 private:
  Words m_folders;
};

}  // namespace opkiln::daemon
