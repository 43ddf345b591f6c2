"""Another user can neither use our daemon nor plant anything that we would load."""

import os

import pytest
from support.container import as_root
from support.loads import failure_of, load_number

pytestmark = as_root

OTHER = 4322


def status(box, **options):
    return box.report("daemon", "status", status=None, **options)


def test_two_users_with_one_home_have_a_daemon_and_a_store_each(box):
    for user in (box.user, OTHER, 0):
        assert load_number(box, 1, user=user) == ""
        assert box.report("stats", user=user)["compiles"] == 1
    for part in ("pid", "socket", "store"):
        assert len({status(box, user=user)[part] for user in (box.user, OTHER, 0)}) == 3


def test_another_user_can_reach_neither_socket_nor_store(box):
    load_number(box, 1, prelude="import os; os.umask(0)\n")
    ours = status(box)
    for attempt in (
        f"import socket; socket.socket(socket.AF_UNIX).connect({ours['socket']!r})",
        f"open({ours['store']!r} + '/store.db', 'r+')",
        f"open({ours['store']!r} + '/store.db-journal', 'w')",
    ):
        assert "PermissionError" in box.python(attempt, user=OTHER, status=1).stderr


def test_the_daemon_refuses_another_user_who_reaches_its_socket(box):
    load_number(box, 1)
    ours = status(box)
    os.link(box.inside(ours["socket"]), link := box.inside("/tmp/open.sock"))
    link.chmod(0o777)
    code = """
        import socket
        peer = socket.socket(socket.AF_UNIX)
        peer.connect("/tmp/open.sock")
        print(peer.recv(1))
    """
    assert box.python(code, user=OTHER).stdout == "b''\n"
    log = box.inside(ours["store"]) / "daemon.log"
    assert "refused a connection from another user" in log.read_text()


def test_a_client_refuses_another_users_socket(box):
    code = f"""
        import os, socket
        server = socket.socket(socket.AF_UNIX)
        os.umask(0)
        server.bind({status(box)["socket"]!r})
        os.seteuid({OTHER})
        server.listen()
        print(flush=True)
        input()
    """
    impostor = box.start_python(code, user=0)
    impostor.stdout.readline()
    assert "another user is listening" in failure_of(box, 1)
    impostor.communicate("\n")


@pytest.mark.parametrize("command", [["mkdir", "-m", "777"], ["ln", "-s", "/home"]])
def test_folders_that_another_user_made_in_our_name_are_passed_over(box, command):
    names = [f"{parent}/opkiln-{box.user}" for parent in ("/tmp", "/var/tmp", "/dev/shm")]
    for name in names[:2]:
        box.run(*command, name, user=OTHER)
    assert load_number(box, 1, HOME=None) == ""
    assert not list(box.inside("/home").iterdir())
    box.opkiln("daemon", "stop", HOME=None)
    box.run("rm", "-r", names[2])
    box.run(*command, names[2], user=OTHER)
    assert "Set TMPDIR" in failure_of(box, 1, HOME=None)
    assert load_number(box, 1, HOME=None, TMPDIR="/home") == ""


@pytest.mark.parametrize("victim", [4321, 0])
def test_a_store_that_another_user_filled_is_not_loaded_from(box, victim):
    load_number(box, 1, user=OTHER, OPKILN_CACHE_DIR="/tmp/common")
    box.opkiln("daemon", "stop", user=OTHER, OPKILN_CACHE_DIR="/tmp/common")
    notes = box.inside("/home/notes")
    box.run("touch", "/home/notes", user=victim)
    box.run("ln", "-sf", "/home/notes", "/tmp/common/daemon.log", user=OTHER)
    box.run("chmod", "-R", "a+rwX", "/tmp/common", user=OTHER)
    options = {"user": victim, "OPKILN_CACHE_DIR": "/tmp/common"}
    assert "not in the cache" in failure_of(box, 1, OPKILN_NO_COMPILE=1, **options)
    warning = load_number(box, 1, **options)
    assert warning.count("\n") == 1 and f"belongs to user {OTHER}" in warning
    assert notes.read_text() == ""
