"""Real daemons on one shared folder, whose opens fail as they do over NFS."""

import errno

import pytest
from support.node import COMMAND, wait_until
from team.ops import counts, load

FLAKY_OPEN = """
    #define _GNU_SOURCE
    #include <errno.h>
    #include <string.h>
    #include <sys/syscall.h>
    #include <unistd.h>

    int open(const char* path, int flags, int mode) {
      static _Atomic int reads;
      if (strstr(path, "/shared/v1/") && (flags & 3) == 0 && ++reads % EVERY == 0) {
        write(2, "injected\\n", 9);
        errno = FAULT;
        return -1;
      }
      return syscall(SYS_openat, -100, path, flags, mode);
    }
"""


def files_in(folder):
    found = [path for path in folder.glob("v1/*/[0-9a-f]*") if path.is_file()]
    return {path: (path.stat().st_ino, path.read_bytes()) for path in found}


# With the last, a file that cannot be created, since it exists, can never be read either.
@pytest.mark.parametrize(
    ("fault", "every"), [(errno.ESTALE, 2), (errno.EBUSY, 2), (errno.ENOENT, 2), (errno.ENOENT, 1)]
)
def test_loads_succeed_and_published_files_stay(publisher, tmp_path, fault, every):
    shared, library = tmp_path / "shared", tmp_path / "flaky.so"
    first, second = (publisher(OPKILN_REMOTE=shared.as_uri()) for _ in range(2))
    source = first.write("flaky.c", FLAKY_OPEN)
    first.run(
        "gcc", "-shared", "-fPIC", f"-DFAULT={fault}", f"-DEVERY={every}", source, "-o", library
    )
    load(first)
    wait_until(lambda: counts(first, "uploads") == (1,))
    published = files_in(shared)
    assert len(published) == 2
    daemon = second.start(COMMAND, "daemon", "run", LD_PRELOAD=library)
    wait_until(lambda: second.report("daemon", "status", status=None)["running"])
    load(second)
    wait_until(lambda: counts(second, "queued_uploads", "upload_errors") != (1, 0))
    second.stop()
    assert "injected" in daemon.communicate()[1]
    assert files_in(shared).items() >= published.items()
