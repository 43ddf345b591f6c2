"""An install takes what pip or uv would, from the same sources, and fits it to the torch."""

import json
import subprocess

import pytest
from opkiln._packages.request import Request
from support.small_installs import LOADER, Index, sha256

NEWEST_AND_OLDEST = ["pip-22.0.2", "pip-26.3.1"]


@pytest.mark.parametrize("tool", ["pip", *NEWEST_AND_OLDEST, "uv"])
def test_torch_comes_first_and_the_rest_is_built_for_it(make_venv, index, tool):
    venv = make_venv(tool, torch=None)
    index.torch(1), index.torch(2)
    index.wheel("pinner", "1.0", needs=["torch==1.0"])
    index.wheel("helper", "1.0")
    index.sdist("scan", setup="needs += ['helper']")  # Which its PKG-INFO does not say.
    venv.write("requirements.txt", "scan\ntorch\npinner\n")
    done = venv.own("install", "-r", "requirements.txt")
    assert done.stdout.endswith("Installed helper 1.0, pinner 1.0, scan 1.0, torch 1.0\n")
    assert venv.value("scan.lib.release()") == "1"
    assert not (venv.site / "scan-1.0.dist-info/direct_url.json").exists()
    assert list((venv.folder / "tmp").glob("opkiln*")) == []


def test_a_folder_is_built_for_the_torch_that_the_request_names(venv, index):
    index.torch(2), index.torch(3)
    folder = index.project("mine")
    said = venv.own("install", "torch==2.0", folder).stderr
    assert venv.value("mine.lib.release()") == "2" and "torch has changed" in said
    origin = json.loads((venv.site / "mine-1.0.dist-info/direct_url.json").read_text())
    assert origin["url"] == folder.as_uri()


def test_a_release_whose_wheel_pins_another_torch_is_built(venv, index):
    index.torch(2)
    index.wheel("formers", "0.1")
    index.prebuilt("formers", "1.0", 2, needs=["torch==2.0"])
    index.sdist("formers")
    assert venv.own("install", "torch", "formers").stdout.endswith("Installed formers 1.0\n")
    assert venv.value("formers.lib.release()") == "1"


def test_an_older_release_is_taken_only_if_it_was_made_for_this_torch(venv, index):
    index.torch(2)
    index.wheel("ancient", "0.1"), index.wheel("ancient", "1.0", needs=["torch>=2"])
    before = venv.files()
    said = venv.own("install", "ancient", status=1).stderr
    assert "ancient 1.0 needs torch>=2" in said and "Ask for ancient==0.1" in said
    assert "To change torch, name" in venv.own("install", "ancient==1.0", status=1).stderr
    assert venv.files() == before
    for release in (1, 2):
        index.prebuilt("vision", f"0.{release}", release, needs=[f"torch=={release}.0"])
    index.wheel("models", "1.0", needs=["vision"])
    assert "taking vision 0.1, the release for torch 1.0" in venv.own("install", "models").stderr


def test_rebuilds_and_tools_come_from_the_requests_own_index(venv, tool, index, tmp_path):
    private = Index(tmp_path / "private")
    for place, origin in ((index, "public"), (private, "private")):
        python = f"{LOADER}origin = {origin!r}\n"
        setup = f"asks_for = ['tool']\ndef before():\n import tool; assert tool.at == {origin!r}"
        place.sdist("acme", setup=setup, files={"acme/__init__.py": python})
        for version in ("1", "2"):
            place.wheel("tool", version, {"tool.py": f"at = {origin if version == '1' else 2!r}"})
    private.prebuilt("acme", "1.0", 2)
    venv.write("pins.txt", "tool<2\n")
    listed = f"# Ours\r\n--index-url {private.url}\r\n-c pins.txt\r\nacme\r\n"
    (venv.folder / "requirements.txt").write_text(listed, "utf-8-sig")
    # To uv, a file's index counts only where no other is configured.
    options = ["-i", private.url] if tool == "uv" else []
    venv.own("install", "-r", "requirements.txt", *options)
    assert venv.value("acme.origin, acme.lib.release()") == "private 1"
    assert not list(venv.site.glob("tool*"))


def test_hashes_govern_a_rebuild(venv, index):
    wheel, sdist = index.prebuilt("acme", "1.0", 2), index.sdist("acme")
    venv.write("requirements.txt", f"acme==1.0 {sha256(wheel)}\n")
    command = ["install", "--no-deps", "-r", "requirements.txt"]
    assert "hash" in venv.own(*command, status=1).stderr.lower()
    venv.write("requirements.txt", f"acme==1.0 \\\n {sha256(wheel)} \\\n {sha256(sdist)}\n")
    venv.own(*command)
    assert venv.value("acme.lib.release()") == "1"


def test_a_wheel_file_is_replaced_only_by_its_own_source(venv, index, tmp_path):
    index.sdist("attn")
    files = Index(tmp_path / "files")
    fork = files.prebuilt("attn", "1.0+ours", 2)
    assert "nothing says where its source is" in venv.own("install", fork, status=1).stderr
    edited = files.prebuilt("attn", "1.0+cu12torch2", 2, python=f"{LOADER}edited = True\n")
    assert "may be another's" in venv.own("install", edited, status=1).stderr
    venv.own("install", files.prebuilt("attn", "1.0+cu13torch2", 2))
    assert venv.value("attn.lib.release()") == "1"


def test_a_named_package_that_is_installed_and_does_not_fit_is_rebuilt(venv, index):
    index.prebuilt("acme", "1.0", 2), index.sdist("acme")
    venv.plain("acme")
    venv.own("install", "-r", venv.write("requirements.txt", "acme\n"))
    assert venv.value("acme.lib.release()") == "1"
    assert "installed already" in venv.own("install", "acme").stdout


def test_the_installers_conflicts_and_gits_errors_are_shown(venv, index):
    index.wheel("base", "1.0"), index.wheel("user", "1.0", needs=["base==1.0"])
    venv.plain("user")
    index.wheel("base", "2.0")
    assert "base==1.0" in venv.own("install", "base==2.0").stderr
    said = venv.own("install", f"git+file://{venv.folder}/absent.git", status=1).stderr
    assert "does not appear to be a git repository" in said


def test_a_library_may_need_one_that_a_required_package_loads_globally(make_venv, index):
    venv = make_venv(torch=None)
    loader = "import ctypes\nlib = ctypes.CDLL(__path__[0] + '/lib.so', ctypes.RTLD_GLOBAL)\n"
    for name, source, needs in [
        ("core", "int shared = 7;", []),
        ("stranger", "extern int shared; int get(void) { return shared; }", []),
        ("binding", "extern int shared; int get(void) { return shared; }", ["core"]),
    ]:
        files = {"a.c": source, f"{name}/__init__.py": loader}
        index.sdist(name, native=False, setup=f"sources, needs = ['a.c'], {needs}", files=files)
    venv.own("install", "core")
    assert "undefined symbol: shared" in venv.own("install", "stranger", status=1).stderr
    assert "needs lib.so of core to be loaded first" in venv.own("install", "binding").stderr
    code = "import core, binding; print(binding.lib.get())"
    assert venv.run(venv.interpreter, "-c", code).stdout == "7\n"


@pytest.mark.parametrize(
    "code, fault",
    [
        ("", ""),
        ("int gone(void); int (*used)(void) = gone;", "undefined symbol: gone"),
        ("void PyInit_lib(void) {}", "base.so: cannot open"),
    ],
)
def test_a_plain_library_may_need_another_of_its_wheel_with_no_run_path(
    make_venv, index, code, fault
):
    setup = """
        import subprocess
        sources, link = ["a.c"], ["pair/base.so"]
        base = ["gcc", "-shared", "-Wl,-soname,base.so", "base.c", "-o", "pair/base.so"]
        before = lambda: subprocess.run(base, check=True)
    """
    files = {"base.c": "int base(void) { return 1; }"}
    files["a.c"] = f"int base(void); int top(void) {{ return base(); }}\n{code}"
    folder = index.project("pair", native=False, setup=setup, files=files)
    said = make_venv(torch=None).own("install", folder, status=int(bool(fault))).stderr
    assert (fault or "lib.so loads") in said


@pytest.mark.parametrize("option", ["--target", "--prefix"])
def test_other_folders_get_the_same_checks(venv, index, option):
    index.sdist("good")
    index.sdist("bad", files={"lib.c": "int gone(void); int (*used)(void) = gone;"})
    before, folder = venv.files(), venv.folder / "other"
    said = venv.own("install", "--no-deps", option, folder, "good", "bad", status=1).stderr
    assert "lib.so does not load" in said and "undefined symbol: gone" in said
    assert not list(folder.rglob("*.py"))
    venv.own("install", "--no-deps", option, folder, "good")
    (library,) = folder.rglob("good/lib.so")
    assert venv.value("good.lib.release()", PYTHONPATH=library.parents[1]) == "1"
    assert venv.files() == before


def test_a_dry_run_builds_and_changes_nothing(venv, index):
    index.sdist("scan", setup="def before(): raise SystemExit('it was built')")
    before, done = venv.files(), venv.own("install", "--dry-run", "scan")
    assert "Would install" in done.stdout + done.stderr and venv.files() == before


def test_a_build_sees_no_stand_ins_and_shows_its_output_if_asked(make_venv, index):
    venv = make_venv()
    venv.own("enable", "--apex")
    look = "import importlib.util as u; print('finds', u.find_spec('amp_C'), u.find_spec('apex'))"
    setup = f"import os, sys\nos.spawnl(os.P_WAIT, sys.executable, sys.executable, '-c', {look!r})"
    index.sdist("plain", setup=setup, native=False)
    assert "finds None None" in venv.own("install", "-v", "plain").stderr
    index.sdist("other", setup=setup, native=False)
    assert "finds None None" in venv.own("install", "other", OPKILN_VERBOSE="true").stderr


def test_an_opkiln_that_is_installed_apart_acts_on_the_active_environment(make_venv, index):
    apart, active = make_venv(torch=None), make_venv()
    (active.site / "own.pth").unlink()
    (apart.prefix / "uv-receipt.toml").touch()
    index.sdist("scan")
    apart.own("install", "scan", VIRTUAL_ENV=active.prefix)
    assert active.value("scan.lib.release()") == "1"
    assert apart.own("repair", "--python", active.prefix, "scan").stdout.endswith("scan 1.0\n")
    assert "there is no Python at" in apart.own("install", "--python=no", "x", status=1).stderr


def test_a_project_in_a_subdirectory_is_cached_with_the_sources_above_it(venv, index):
    folder = index.project("nested", setup="sources = ['../kernel.c']")
    (folder / "lib.c").rename(kernel := folder.with_name("kernel.c"))

    def install_a_commit():
        git = ["git", "-C", folder.parent, "-c", "user.name=t", "-c", "user.email=t@localhost"]
        for words in (["init", "-q"], ["add", "."], ["commit", "-qm.", "--allow-empty"]):
            subprocess.run([*git, *words], check=True)
        url = f"git+{folder.parent.as_uri()}#subdirectory={folder.name}"
        return venv.own("install", "--force-reinstall", "--no-deps", url).stderr

    assert "building nested" in install_a_commit()
    assert "from the local cache" in install_a_commit()
    kernel.write_text(f"#define OPTION 7\n{kernel.read_text()}")
    install_a_commit()
    assert venv.value("nested.lib.option()") == "7"
    assert {each["op"] for each in venv.report("ls")} == {"nested"}


@pytest.mark.parametrize(
    ("arguments", "is_another"),
    [
        (["scan"], False),
        (["torch", "scan"], False),
        (["torch>=2.3"], False),
        (["torch==2.4.0"], False),
        (["--no-binary", "torch", "-U", "scan"], False),
        (["torch<2; python_version < '3'"], False),
        (["torch==2.5"], True),
        (["-qU", "torch"], True),
        (["-Ptorch", "scan"], True),
        (["dist/torch-2.5.0-cp311-cp311-linux_x86_64.whl"], True),
    ],
)
def test_which_requests_name_another_torch(arguments, is_another):
    assert Request(arguments).names_another_torch("2.4.0+cu121") == is_another


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_requirements_files_are_read_as_users_save_them(tmp_path, encoding, monkeypatch):
    monkeypatch.setenv("PLACE", "ours")
    (tmp_path / "more.txt").write_text("-i file:///${PLACE}  # why\r\n-r all.txt\r\n", encoding)
    (tmp_path / "all.txt").write_text("Torch == 2.5 \\\r\n --hash=sha256:0\r\n-rmore.txt", encoding)
    request = Request(["-r", str(tmp_path / "all.txt")])
    assert request.index_lines == ["--index-url file:///ours"]
    assert request.hashes("torch") == ["sha256:0"] and request.names_another_torch("2.4")
