"""A home that other machines share never holds the database."""

import subprocess

import pytest
from support.container import as_root
from support.loads import failure_of, load_number

pytestmark = as_root

FAKE_TYPE = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>
#include <sys/statfs.h>
int statfs(const char* path, struct statfs* info) {
  int result = ((int (*)(const char*, struct statfs*))dlsym(RTLD_NEXT, "statfs"))(path, info);
  if (strncmp(path, "/home", 5) == 0) info->f_type = TYPE;
  return result;
}
"""
TYPES = {"NFS": "0x6969", "Lustre": "0x0BD00BD0", "GPFS": "0x47504653"}


def check_store_is_on_the_node(box):
    assert load_number(box, 1) == ""
    assert load_number(box, 1, OPKILN_NO_COMPILE=1) == ""
    assert box.inside(f"/var/tmp/opkiln-{box.user}/store/store.db").exists()
    assert box.run("ls", "-A", "/home").stdout == ""


@pytest.mark.parametrize("name", TYPES)
def test_a_kernels_network_file_system(box, name):
    library = box.env["LD_PRELOAD"] = box.folder / "fake.so"
    source = box.write("fake.c", FAKE_TYPE)
    subprocess.run(
        ["gcc", "-shared", "-fPIC", f"-DTYPE={TYPES[name]}", source, "-o", library], check=True
    )
    check_store_is_on_the_node(box)
    message = failure_of(box, 1, OPKILN_CACHE_DIR="/home/store")
    assert "network file system" in message and "OPKILN_REMOTE=file:///home/store" in message


def test_a_fuse_mount_holds_the_store_only_if_asked_to(box):
    box.mount("/server")
    box.as_admin("bindfs", "/server", "/home")
    check_store_is_on_the_node(box)
    assert load_number(box, 1, OPKILN_CACHE_DIR="/home/store") == ""
    assert box.inside("/server/store/store.db").exists()


def test_a_containers_layers_are_local_though_they_are_fuse(box):
    box.mount("/layers")
    box.as_admin("bindfs", "-o", "subtype=fuse-overlayfs", "/layers", "/home")
    assert load_number(box, 1) == ""
    assert box.inside("/layers/.cache/opkiln/store.db").exists()
