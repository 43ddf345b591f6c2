#include "base/file_systems.hpp"

#include <mntent.h>
#include <sys/statfs.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <filesystem>
#include <memory>

namespace opkiln::inline base {
namespace {

// NFS, Lustre, GPFS, CIFS, SMB2, Ceph, BeeGFS, OpenAFS, the kernel's AFS, PanFS, Weka, GFS2, OCFS2.
constexpr std::array<std::uint32_t, 13> k_network_types{
    0x6969,     0x0BD00BD0, 0x47504653, 0xFF534D42, 0xFE534D42, 0x00C36400, 0x19830326,
    0x5346414F, 0x6B414653, 0xAAD7AAEA, 0x18031977, 0x01161970, 0x7461636F};

// ext4, XFS, Btrfs, tmpfs, overlayfs, ZFS and F2FS.
constexpr std::array<std::uint32_t, 7> k_local_types{0xEF53,     0x58465342, 0x9123683E, 0x01021994,
                                                     0x794C7630, 0x2FC12FC1, 0xF2F52010};

constexpr std::uint32_t k_fuse_type = 0x65735546;
constexpr std::uint64_t k_ample_bytes = 32 << 20;

// All zeros if the path does not exist.
struct statfs describe(const std::string& path) {
  struct statfs info{};
  statfs(path.c_str(), &info);
  return info;
}

std::uint32_t type_of(const std::string& path) { return describe(path).f_type; }

// Such as "fuse.sshfs". Of the mounts above a path, the last one covers the others.
std::string mount_type_of(const std::string& path) {
  std::error_code gone;
  const std::string real = std::filesystem::canonical(path, gone).string() + "/";
  const std::unique_ptr<FILE, int (*)(FILE*)> table(setmntent("/proc/self/mounts", "re"),
                                                    endmntent);
  std::string type;
  std::array<char, 4096> line;
  for (mntent mount{}; table && getmntent_r(table.get(), &mount, line.data(), line.size());) {
    if (const std::string folder = mount.mnt_dir; folder == "/" || real.starts_with(folder + "/")) {
      type = mount.mnt_type;
    }
  }
  return type;
}

}  // namespace

bool is_on_network(const std::string& path) {
  return std::ranges::count(k_network_types, type_of(path)) > 0;
}

bool may_be_on_network(const std::string& path) {
  if (type_of(path) != k_fuse_type) {
    return is_on_network(path);
  }
  const std::string type = mount_type_of(path);
  return type.find("overlay") == type.npos && type.find("squash") == type.npos;
}

bool is_on_local_disk(const std::string& path) {
  return std::ranges::count(k_local_types, type_of(path)) > 0;
}

bool has_room(const std::string& path, std::size_t bytes) {
  const struct statfs info = describe(path);
  return info.f_bavail * info.f_bsize >= bytes + k_ample_bytes;
}

}  // namespace opkiln::inline base
