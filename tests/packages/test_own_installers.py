"""People keep their installer: uv's projects, and pip under `opkiln run` or `opkiln enable`."""

import pytest
from opkiln._packages.uv_project import _Sync
from support.small_installs import UV

PROJECT = """
[project]
name = "work"
version = "1"
requires-python = ">=3.8"
dependencies = ["scan", "torch=={}.0"]
"""


def built_for(venv):
    code = "import scan; print(scan.lib.release())"
    return venv.run(venv.folder / "work/.venv/bin/python", "-c", code).stdout.strip()


def test_a_second_sync_keeps_a_group_that_is_named_like_the_action():
    again = _Sync("uv", ["sync", "--group", "sync"], "sync")._sync_again()
    assert again == ["sync", "--frozen", "--group", "sync"]


def test_uv_sync_is_right_after_each_change_of_torch(make_venv, index):
    venv = make_venv(torch=None)
    index.torch(1), index.torch(2), index.sdist("scan", requires=["torch"])
    options = {"cwd": venv.folder / "work", "VIRTUAL_ENV": None, "UV_PYTHON": venv.interpreter}
    lock = venv.folder / "work/uv.lock"
    for release in "121":
        venv.write("work/pyproject.toml", PROJECT.format(release))
        venv.run(UV, "lock", **options)
        locked = lock.read_text()
        venv.own("run", "--", UV, "sync", "--locked", **options)
        assert built_for(venv) == release and lock.read_text() == locked
    assert venv.stats()["compiles"] == 2
    assert "scan" not in venv.own("run", "--", UV, "sync", **options).stderr
    assert "scan" not in venv.run(UV, "sync", **options).stderr
    # uv's cache has the build for torch 1, and gives it to a new environment whatever its torch.
    venv.write("work/pyproject.toml", PROJECT.format(2))
    venv.run("rm", "-r", "work/.venv")
    venv.own("run", "--", UV, "sync", **options)
    assert built_for(venv) == "2"


def test_uv_add_builds_for_the_projects_torch(make_venv, index):
    venv = make_venv(torch=None)
    index.torch(1), index.torch(2), index.sdist("scan")
    project = venv.write("work/pyproject.toml", PROJECT.format(1).replace('"scan", ', "")).parent
    options = {"cwd": project, "VIRTUAL_ENV": None, "UV_PYTHON": venv.interpreter}
    assert "No module named 'torch'" in venv.run(UV, "add", "scan", status=None, **options).stderr
    venv.own("run", "--", UV, "add", "scan", **options)
    assert built_for(venv) == "1"


@pytest.mark.parametrize("way", ["pip under run", "uv under run", "pip after enable"])
def test_pip_install_builds_what_opkiln_install_would(make_venv, index, way):
    venv = make_venv(way.split()[0])
    index.sdist("scan"), index.torch(2)
    failed = venv.plain("scan", status=None)
    assert failed.returncode and "No module named 'torch'" in failed.stdout + failed.stderr
    if way.endswith("enable"):
        venv.own("enable")
    start = [venv.interpreter, "-m", "opkiln", "run", "--"] if way.endswith("run") else []
    venv.run(*start, *venv.installer, "install", "scan")
    assert venv.value("scan.lib.release()") == "1"
    said = venv.own("install", "--force-reinstall", "--no-deps", "scan").stderr
    assert "is from the local cache" in said
    # The installer's own choice of torch stands.
    index.wheel("newer", "1.0", needs=["torch>=2"])
    venv.run(*start, *venv.installer, "install", "newer", "scan")
    assert venv.value("scan.lib.release()") == "2"


def test_a_bare_uv_never_gets_what_opkiln_install_resolved_with(make_venv, index):
    venv = make_venv()
    index.sdist("plain", native=False)
    venv.own("install", "plain")
    venv.plain("--reinstall", "plain")
    assert venv.value("plain.version") == "1.0"
