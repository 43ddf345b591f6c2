#include "cache/local/folder.hpp"

#include <grp.h>
#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <filesystem>

#include "base/error.hpp"
#include "base/file.hpp"

namespace opkiln::cache {
namespace {

// Many systems give each user a group of their own, and a umask that lets it write.
bool group_is_owners_own(const struct stat& status) {
  std::array<char, 4096> user_text;
  std::array<char, 4096> group_text;
  passwd user{};
  group owners{};
  passwd* found_user = nullptr;
  group* found_group = nullptr;
  getpwuid_r(status.st_uid, &user, user_text.data(), user_text.size(), &found_user);
  getgrgid_r(status.st_gid, &owners, group_text.data(), group_text.size(), &found_group);
  return found_user != nullptr && found_group != nullptr && owners.gr_mem[0] == nullptr &&
         std::string_view(user.pw_name) == owners.gr_name;
}

// Kubernetes gives a pod's volumes to its fsGroup, a number that only that pod's processes have.
bool group_is_pods_own(gid_t number) {
  std::array<char, 4096> text;
  group entry{};
  group* found = nullptr;
  return getgrgid_r(number, &entry, text.data(), text.size(), &found) == 0 && found == nullptr &&
         group_member(number) != 0;
}

[[noreturn]] void refuse_shared(const std::string& path) {
  fail("other users can write {0}, and could plant code there (`chmod go-w {0}` stops them)", path);
}

}  // namespace

void make_private_folder(const std::string& directory) {
  std::error_code reported_below;
  std::filesystem::create_directories(std::filesystem::path(directory).parent_path(),
                                      reported_below);
  if (mkdir(directory.c_str(), 0700) != 0 && errno != EEXIST) {
    throw_errno(directory);
  }
  require_private(directory);
}

void require_private(const std::string& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) {
    return;
  }
  if (status.st_uid != geteuid() && status.st_uid != 0) {
    fail("{} belongs to user {}, who could plant code there", path, status.st_uid);
  }
  if ((status.st_mode & S_IWOTH) != 0 ||
      ((status.st_mode & S_IWGRP) != 0 && !group_is_owners_own(status) &&
       !group_is_pods_own(status.st_gid))) {
    refuse_shared(path);
  }
}

void require_not_world_writable(const std::string& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) == 0 && (status.st_mode & S_IWOTH) != 0) {
    refuse_shared(path);
  }
}

}  // namespace opkiln::cache
