// A team store on a network file system.
#include <fcntl.h>
#include <sys/stat.h>

#include <atomic>

#include "tests/cache/scene.hpp"

namespace {

// The next opens of files in a team folder fail with this errno, as they can on NFS.
std::atomic<int> injected_errno;
std::atomic<int> injections_left;

}  // namespace

extern "C" int __real_open(const char* path, int flags, mode_t mode);
extern "C" int __wrap_open(const char* path, int flags, mode_t mode) {
  if (injections_left > 0 && std::string_view(path).find("/v1/") != std::string::npos) {
    --injections_left;
    errno = injected_errno;
    return -1;
  }
  return __real_open(path, flags, mode);
}

namespace opkiln::cache::test {

TEST_CASE("a shared folder survives NFS's errors, and its files are never replaced") {
  const Team team;
  fs::permissions(team.folder / "shared", fs::perms(02770));
  const Build build("op");
  team.publish(build);
  CHECK(fs::status(team.blob(build)).permissions() == fs::perms(0640));
  CHECK(fs::status(team.folder / "shared/v1/keys").permissions() == fs::perms(02770));
  fs::create_hard_link(team.blob(build), team.folder / "blob");
  fs::create_hard_link(team.slot(build), team.folder / "slot");

  for (const int code : {ESTALE, EBUSY}) {
    injected_errno = code;
    injections_left = 2;
    CHECK(Machine(team.reader()).serves(build));
  }
  // The client remembers a miss: the files look absent, yet creating them says that they exist.
  injected_errno = ENOENT;
  for (int hidden = 1; hidden <= 3; ++hidden) {
    injections_left = hidden;
    team.publish(build);
  }
  CHECK(fs::equivalent(team.blob(build), team.folder / "blob"));
  CHECK(fs::equivalent(team.slot(build), team.folder / "slot"));
}

TEST_CASE("a folder that hangs costs one timeout") {
  const Team team;
  const Build build("op");
  team.publish(build);
  fs::remove(team.slot(build));
  REQUIRE(mkfifo(team.slot(build).c_str(), 0600) == 0);
  Machine machine(team.reader());
  machine.access.remote_timeout = std::chrono::milliseconds(200);
  CHECK_FALSE(machine.serves(build));
  CHECK_FALSE(machine.serves(build));
  CHECK(machine.count(Counter::remote_errors) == 1);
  CHECK_THAT(machine.warnings, mentions("did not answer in time"));
  const File releases_the_reader(team.slot(build), O_RDWR);
}

}  // namespace opkiln::cache::test
