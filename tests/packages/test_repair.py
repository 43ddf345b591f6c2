"""`opkiln repair` after torch has changed."""

import json
import shutil
from pathlib import Path

from support.small_installs import LOADER, Index

OPTION = "import os\nflags += ['-DOPTION=' + os.environ.get('SCAN_OPTION', '0')]"
OPTION += "\nos.getenv('MY_TOKEN')"
FIXTURES = Path(__file__).parent / "fixtures/v1"


def upgrade_torch(venv):
    venv.index.torch(2)
    venv.plain("--no-deps", "torch==2.0")


def test_it_replays_the_index_the_variables_and_the_settings(venv, index, tmp_path):
    private = Index(tmp_path / "private")
    index.sdist("scan", files={"lib.c": "#error This is the public one"})
    kernel = private.project("scan") / "lib.c"
    files = {"lib.c": kernel.read_text() + "int setting(void) { return SETTING; }"}
    private.sdist("scan", setup=OPTION, files=files)
    venv.own(
        "install", "-i", private.url, "-CSETTING=5", "scan", SCAN_OPTION="3", MY_TOKEN="s3cr3t"
    )
    assert "s3cr3t" not in (venv.site / "scan-1.0.dist-info/opkiln_recipe.json").read_text()
    upgrade_torch(venv)
    assert "opkiln repair scan" in venv.own("doctor", status=1).stdout
    assert venv.own("repair").stdout == "Installed scan 1.0\n"
    assert venv.value("scan.lib.release(), scan.lib.option(), scan.lib.setting()") == "2 3 5"
    assert "No installed package needs repair" in venv.own("repair").stdout


def test_it_refuses_to_guess_and_goes_on(venv, index, tmp_path):
    files = Index(tmp_path / "files")
    fork = files.prebuilt("fork", "1.0+ours", 1)
    files.prebuilt("private", "1.0", 1, python=f"{LOADER}is_ours = True\n")
    for release in (1, 2):
        index.prebuilt("vision", f"0.{release}", release, needs=[f"torch=={release}.0"])
    index.prebuilt("scan", "1.0", 1)
    venv.plain(fork, "vision==0.1", "scan"), venv.plain("-i", files.url, "private")
    index.sdist("fork"), index.sdist("scan")
    index.sdist("private", setup="raise SystemExit('the namesake ran')")
    upgrade_torch(venv)
    said = venv.own("repair", status=1).stderr
    assert "could not repair fork, private" in said and "namesake ran" not in said
    assert "nothing says where its source is" in said and "may be another's" in said
    assert venv.value("scan.lib.release()") == venv.value("vision.lib.release()") == "2"


def test_it_refuses_another_source_under_the_same_version(make_venv, index):
    venv = make_venv("pip")
    index.sdist("scan")
    venv.own("install", "scan")
    index.sdist("scan", files={"scan/more.py": ""})
    assert "is not what this was built from" in venv.own("repair", "scan", status=1).stderr
    assert "absent is not installed" in venv.own("repair", "absent", status=1).stderr


def test_it_works_in_a_project_that_uses_uvs_match_runtime(make_venv, index):
    venv = make_venv()
    index.sdist("scan")
    venv.own("install", "scan")
    upgrade_torch(venv)
    settings = "extra-build-dependencies.scan = [{requirement = 'torch', match-runtime = true}]"
    project = venv.write("work/pyproject.toml", f"[tool.uv]\n{settings}\n").parent
    venv.own("repair", cwd=project)
    assert venv.value("scan.lib.release()") == "2"


def test_a_recipe_of_version_1_is_replayed(make_venv, index):
    venv = make_venv()
    index.sdist("scan", setup=OPTION)
    venv.own("install", "scan")
    recipe = venv.site / "scan-1.0.dist-info/opkiln_recipe.json"
    shutil.copy(FIXTURES / "opkiln_recipe.json", recipe)
    venv.own("repair", "scan")
    assert venv.value("scan.lib.option()") == "3"
    recipe.write_text(json.dumps({"version": 2}))
    assert "Upgrade opkiln" in venv.own("repair", "scan", status=1).stderr
