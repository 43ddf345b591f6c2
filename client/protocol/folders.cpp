#include "client/protocol/folders.hpp"

#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>

#include "base/error.hpp"
#include "base/file_stamps.hpp"
#include "base/file_systems.hpp"
#include "base/text.hpp"
#include "client/protocol/installation.hpp"

namespace opkiln::client {
namespace {

// Adds the last resorts, if their paths leave room for a socket's name.
std::vector<std::string> with_folders_from(const Caller& caller, std::vector<std::string> folders) {
  for (const char* name : {"XDG_RUNTIME_DIR", "TMPDIR"}) {
    const std::string folder = variable(caller.environment, name).value_or("");
    if (folder.starts_with('/') && folder.size() + 48 < sizeof(sockaddr_un::sun_path)) {
      folders.push_back(folder);
    }
  }
  return folders;
}

// Our own folder under the first parent that allows one. Another user may have taken the name.
std::string private_dir(const std::vector<std::string>& parents) {
  for (const std::string& parent : parents) {
    std::string path = fmt::format("{}/opkiln-{}", parent, geteuid());
    struct stat info{};
    const auto exists = [&] { return lstat(path.c_str(), &info) == 0; };
    if (!exists()) {
      mkdir(path.c_str(), 0700);
      exists();
    }
    if (S_ISDIR(info.st_mode) && info.st_uid == geteuid() && (info.st_mode & 077) == 0 &&
        access(path.c_str(), W_OK) == 0) {
      return path;
    }
  }
  fail(
      "cannot make a private folder opkiln-{} in any of {}. Set TMPDIR to a writable folder with a "
      "short path, or remove the folder of that name that is not yours alone.",
      geteuid(), join(parents, ", "));
}

}  // namespace

std::string xdg_dir(const Caller& caller, const char* name, const char* under_home) {
  const std::string chosen = variable(caller.environment, name).value_or("");
  const std::string home = variable(caller.environment, "HOME").value_or("");
  if (chosen.starts_with('/')) {
    return absolute("opkiln", chosen);
  }
  return home.starts_with('/') ? absolute("opkiln", home + "/" + under_home) : "";
}

std::string nearest_existing(std::string path) {
  while (path != "/" && access(path.c_str(), F_OK) != 0) {
    path = parent_of(path);
  }
  return path;
}

std::vector<std::string> config_files(const Caller& caller) {
  std::vector<std::string> files{"/etc/opkiln/config.toml"};
  if (const std::string folder = xdg_dir(caller, "XDG_CONFIG_HOME", ".config"); !folder.empty()) {
    files.push_back(folder + "/config.toml");
  }
  return files;
}

std::string own_part_of(const std::string& folder) {
  struct stat info{};
  const bool is_everyones = stat(folder.c_str(), &info) == 0 && (info.st_mode & S_IWOTH) != 0 &&
                            access((folder + "/store.db").c_str(), F_OK) != 0;
  return is_everyones ? fmt::format("{}/store-{}", folder, geteuid()) : folder;
}

std::string store_dir(const Caller& caller, const std::string& chosen) {
  if (!chosen.empty()) {
    if (is_on_network(nearest_existing(chosen))) {
      fail(
          "the cache folder {0} is on a network file system, where a database would be damaged. "
          "Unset OPKILN_CACHE_DIR, and share builds with OPKILN_REMOTE=file://{0} instead.",
          chosen);
    }
    return own_part_of(chosen);
  }
  if (std::string usual = xdg_dir(caller, "XDG_CACHE_HOME", ".cache"); !usual.empty()) {
    const std::string existing = nearest_existing(usual);
    // Root in a container can write a user's mounted store, but must not run code from it.
    struct stat info{};
    const bool is_anothers = stat(usual.c_str(), &info) == 0 && info.st_uid != geteuid();
    if (!is_anothers && !may_be_on_network(existing) &&
        access((existing + "/").c_str(), W_OK) == 0) {
      return own_part_of(usual);
    }
  }
  return private_dir(with_folders_from(caller, {"/var/tmp", "/tmp", "/dev/shm"})) + "/store";
}

std::string frozen_store_dir(const Caller& caller) {
  const std::string usual = xdg_dir(caller, "XDG_CACHE_HOME", ".cache");
  struct stat info{};
  const bool is_trusted = stat(usual.c_str(), &info) == 0 && (info.st_mode & 022) == 0 &&
                          (info.st_uid == geteuid() || info.st_uid == 0);
  return is_trusted && access(usual.c_str(), W_OK) != 0 && !may_be_on_network(usual) &&
                 access((usual + "/store.db").c_str(), R_OK) == 0
             ? usual
             : "";
}

std::string runtime_dir(const Caller& caller) {
  // /tmp comes first: a login's runtime folder goes away at logout, while its jobs run on.
  return private_dir(with_folders_from(caller, {"/tmp", "/dev/shm"}));
}

std::string temporary_dir(const Caller& caller) {
  std::vector<std::string> parents = with_folders_from(caller, {"/tmp", "/var/tmp", "/dev/shm"});
  if (const auto chosen = variable(caller.environment, "TMPDIR")) {
    parents.insert(parents.begin(), absolute(*chosen, caller.directory));
  }
  std::vector<std::string> roomy;
  std::ranges::copy_if(parents, std::back_inserter(roomy),
                       [](const std::string& parent) { return has_room(parent); });
  parents.insert(parents.begin(), roomy.begin(), roomy.end());
  return private_dir(parents);
}

std::string socket_path(const Caller& caller, const std::string& store) {
  struct stat mounts{};
  if (stat("/proc/self/ns/mnt", &mounts) != 0 && access("/proc/self/fd", F_OK) != 0) {
    fail("opkiln needs /proc, and there is none here. Mount it in this container or chroot.");
  }
  std::string identity = fmt::format("{}\n{}\n{}", installation().prefix, mounts.st_ino, store);
  for (const FileStamp& part : stamps_of({installation().command(), installation().worker()})) {
    identity += fmt::format("\n{} {} {}", part.inode, part.size, part.modified_ns);
  }
  return fmt::format("{}/{:016x}.sock", runtime_dir(caller), std::hash<std::string>{}(identity));
}

}  // namespace opkiln::client
