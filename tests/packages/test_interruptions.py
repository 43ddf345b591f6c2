"""Whatever stops an install, the environment is as it was or whole, at once or by the next command.

The seeded trial stops real installs at random moments, and compares the environment file by file.
"""

import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from opkiln._packages.transaction import Change, transaction
from support.node import wait_until
from support.small_installs import UV

FIXTURES = Path(__file__).parent / "fixtures/v1"
COMMAND = ["install", "top", "big==2.0"]
FAULTS = ["interrupt", "terminate", "kill", "kill all", "kill twice", "full disk", "rival"]
# These name the folders and times of one run.
VARYING = ("RECORD", "uv_cache.json")


def offer_packages(index):
    """The install upgrades one package, adds two and builds one. Two share a folder and a file."""
    for version in (1, 2):
        files = {f"big/part{n % 7}/m{n + version}.py": f"x = {version}\n" for n in range(150)}
        files.update({"big/data": bytes([version]) * 200_000, "space/__init__.py": f"# {version}"})
        files[f"big-{version}.0.dist-info/entry_points.txt"] = "[console_scripts]\nbig = big:main\n"
        files[f"big-{version}.0.data/data/share/big{version}.txt"] = "shared"
        index.wheel("big", f"{version}.0", files)
    index.wheel("neighbour", "1.0", {"space/neighbour.py": "", "single.py": ""})
    index.wheel("added", "1.0", {f"space/added/m{n}.py": "" for n in range(50)})
    index.wheel("notes", "1.0")
    index.sdist("top", setup="needs += ['added']")


class Trial:
    def __init__(self, venv):
        self.venv, self.pristine = venv, venv.folder / "pristine"
        offer_packages(venv.index)
        venv.plain("big==1.0", "neighbour")
        shutil.copytree(venv.prefix, self.pristine, symlinks=True)
        self.before = venv.files()
        venv.own(*COMMAND)
        self.reset()
        start = time.monotonic()
        process = self.start()
        self.await_change(process)
        self.until_change = time.monotonic() - start
        process.communicate()
        self.of_change = time.monotonic() - start - self.until_change
        self.after = self.steady(venv.files())

    @staticmethod
    def steady(files):
        return {path: None if path.endswith(VARYING) else data for path, data in files.items()}

    def reset(self):
        for path in self.venv.prefix.iterdir():
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        shutil.copytree(self.pristine, self.venv.prefix, symlinks=True, dirs_exist_ok=True)

    def start(self, *command):
        return self.venv.start("setsid", self.venv.interpreter, "-m", "opkiln", *command or COMMAND)

    def await_change(self, process):
        wait_until(
            lambda: process.poll() is not None or any(self.venv.site.glob(".opkiln-*")), pause=0.001
        )

    def pause(self, process, rng):
        """Mostly until some moment of the step that changes the environment."""
        if rng.random() < 0.25:
            time.sleep(rng.uniform(0, self.until_change))
        else:
            self.await_change(process)
            time.sleep(rng.uniform(0, self.of_change))

    def run_with_full_disk(self, rng):
        """The environment is copied to a small disk in its own place, and back afterwards."""
        script = """
            cp -a "$1" "$1.in" && mount -t tmpfs tmpfs "$1" && cp -a "$1.in/." "$1" || exit 99
            mount -o "remount,size=$(($(du -sk "$1" | cut -f1) + $2))k" "$1" || exit 99
            venv=$1; shift 2; "$@"; cp -a "$venv" "$venv.out"
        """
        venv, command = self.venv, [self.venv.interpreter, "-m", "opkiln", *COMMAND]
        room = rng.randrange(0, 2000, 4)
        venv.run("unshare", "-Urm", "sh", "-c", script, "sh", venv.prefix, room, *command)
        shutil.rmtree(venv.prefix), shutil.rmtree(f"{venv.prefix}.in")
        os.rename(f"{venv.prefix}.out", venv.prefix)

    def stop(self, fault, rng):
        process = self.start()
        self.pause(process, rng)
        if fault == "rival":
            self.venv.run(UV, "pip", "install", "notes")
        numbers = {"interrupt": signal.SIGINT, "terminate": signal.SIGTERM, "rival": signal.SIGINT}
        send = os.killpg if fault in ("interrupt", "kill all") else os.kill
        with contextlib.suppress(ProcessLookupError):
            for _ in range(3 if fault == "interrupt" else 1):  # Users press Ctrl-C again.
                send(process.pid, numbers.get(fault, signal.SIGKILL))
                time.sleep(rng.uniform(0, 0.02))
        process.communicate()
        if fault == "kill twice":
            process = self.start("doctor")
            time.sleep(rng.uniform(0, 0.15))
            process.kill(), process.communicate()
        if fault.startswith("kill"):
            self.venv.own("install", "torch")

    def round(self, seed):
        """Returns how it ended."""
        rng, fault = random.Random(seed), FAULTS[seed % len(FAULTS)]
        self.reset()
        self.run_with_full_disk(rng) if fault == "full disk" else self.stop(fault, rng)
        files = self.venv.files()
        if fault == "rival":
            assert self.venv.value("notes.version") == "1.0", f"seed {seed}"
            files = {path: data for path, data in files.items() if "/notes" not in path}
        states = {"as it was": (files, self.before), "whole": (self.steady(files), self.after)}
        differences = {
            ending: sorted(it for it in {*got, *wanted} if got.get(it, 0) != wanted.get(it, 0))
            for ending, (got, wanted) in states.items()
        }
        nearest = min(differences, key=lambda ending: len(differences[ending]))
        assert not differences[nearest], f"seed {seed}, {fault}: not {nearest}"
        return nearest


def test_a_few_rounds_of_the_trial(venv):
    trial = Trial(venv)
    assert "as it was" in [trial.round(seed) for seed in range(len(FAULTS))]


@pytest.mark.slow
@pytest.mark.timeout(7200)
def test_250_rounds_of_the_trial_with_each_installer(venv):
    trial = Trial(venv)
    endings = [trial.round(seed) for seed in range(1000, 1250)]
    print({ending: endings.count(ending) for ending in set(endings)})
    assert endings.count("as it was") > 100


def test_uvs_half_moved_data_is_removed(tmp_path):
    change = Change("big", written=[tmp_path / "big-2.0.dist-info/RECORD"])
    with pytest.raises(OSError, match="full"), transaction(str(tmp_path), [change]):
        (tmp_path / "big-2.0.data/data").mkdir(parents=True)
        raise OSError("the disk is full")
    assert list(tmp_path.iterdir()) == []


def test_an_install_that_another_overtakes_is_resolved_again(venv, index):
    started, go = venv.folder / "started", venv.folder / "go"
    wait = f"""
        def before():
            import os, time
            open('{started}', 'a').write('x')
            while not os.path.exists('{go}'): time.sleep(0.02)
        needs += ['base']
    """
    index.sdist("slow", setup=wait), index.wheel("base", "1.0"), index.wheel("base", "2.0")
    process = venv.start(venv.interpreter, "-m", "opkiln", "install", "slow")
    wait_until(started.exists)
    venv.own("install", "base==1.0")
    go.touch()
    assert "resolved again" in process.communicate()[1] and process.returncode == 0
    assert [it.name for it in venv.site.glob("base-*")] == ["base-1.0.dist-info"]
    assert started.read_text() == "x"


def test_a_killed_install_ends_its_build(make_venv, index):
    venv = make_venv()
    script = f"echo $$ > {venv.folder}/pid.new; mv {venv.folder}/pid.new pid; exec sleep 600"
    endless = f"import subprocess; subprocess.run({script!r}, shell=True, cwd='{venv.folder}')"
    index.sdist("endless", setup=endless)
    process = venv.start(venv.interpreter, "-m", "opkiln", "install", "endless")
    wait_until((venv.folder / "pid").exists)
    status = Path("/proc", (venv.folder / "pid").read_text().strip(), "status")
    process.kill(), process.communicate()
    wait_until(lambda: "sleeping" not in subprocess.getoutput(f"cat {status}"))
    venv.own("install", "torch")
    assert list((venv.folder / "tmp").glob("opkiln-work-*")) == []


def leave_journal(venv):
    """As a killed upgrade of `old` to 2.0 did, in version 1 of the format."""
    text = (FIXTURES / "journal.json").read_text().replace("$SITE", str(venv.site))
    journal = venv.write(f"{venv.site}/.opkiln-journal-x/journal.json", text)
    for path, number in json.loads(text)["changes"][0]["saved"].items():
        Path(path).rename(journal.with_name(str(number)))
    venv.write(f"{venv.site}/old/new.py", "")
    os.utime(journal, (1e9, 1e9))


def test_a_journal_of_version_1_is_undone_unless_someone_has_installed_since(make_venv, index):
    venv = make_venv()
    wheel = index.wheel("old", "1.0")
    index.wheel("old", "3.0")
    shutil.unpack_archive(wheel, venv.site, "zip")
    before = venv.files()
    leave_journal(venv)
    venv.own("repair")
    assert venv.files() == before
    leave_journal(venv)
    (venv.site / "old-1.0.dist-info").rmdir()
    venv.plain("old==3.0")
    venv.own("repair")
    assert venv.value("old.version") == "3.0" and not list(venv.site.glob(".opkiln*"))
