"""What is shown and kept of a build, given the daemon's events. Hours pass on a made-up clock."""

import json
import os
import re
import shutil
import stat
import subprocess
import time
from pathlib import Path

import pytest
from opkiln._packages.progress import listings, logs, summary, timeline
from opkiln._packages.progress.state import Progress
from opkiln._packages.progress.watcher import Watcher

MINUTE = 60
FIXTURES = Path(__file__).with_name("fixtures")


class Build:
    """Plays the daemon for a package in `root`."""

    def __init__(self, root, clock, capsys):
        self.root, self.clock, self.capsys = root, clock, capsys
        root.mkdir(exist_ok=True)
        self.journal = root / "journal"
        self.journal.write_text("")
        self.progress = Progress(self.journal, "attn", root, [])
        self.watcher = Watcher(self.progress, is_verbose=False)
        self.lines, self.began, self.daemon = [], {}, 1

    def tell(self, **event):
        with self.journal.open("a") as journal:
            print(json.dumps({k.replace("_", " "): v for k, v in event.items()}), file=journal)

    def path(self, name):
        return str(self.root / name)

    def ask(self, *names):
        for name in names:
            self.tell(started=self.path(name), **{"in": str(self.root)})

    def queue(self, *names):
        self.ask(*names)
        for path in map(self.path, names):
            self.tell(placeholder=path, source=path, object="")
            self.tell(claimed=path)
            self.tell(queued=[path])

    def job(self, name, **event):
        key = f"{self.daemon} {name}"
        self.tell(job=key, of=self.path(name), at=self.clock[0], daemon=self.daemon, **event)

    def start(self, name, stage="compiling", executor=""):
        self.began[name] = self.clock[0]
        self.job(name, stage=stage, executor=executor)

    def end(self, name, origin="compiled", seconds=None, members=None):
        seconds = seconds or self.clock[0] - self.began[name]
        self.job(name, origin=origin, compile_ms=1000 * seconds, by_Clang=False)
        for member in members or [name]:
            self.tell(done=self.path(member))

    def wait(self, seconds):
        """Gives the latest line."""
        for _ in range(seconds // 5):
            self.clock[0] += 5
            self.watcher.update(b"")
            self.lines += [(self.clock[0], it) for it in self.said().splitlines()]
        return self.lines[-1][1] if self.lines else ""

    def said(self):
        return self.capsys.readouterr().err

    def compile_all(self, minutes, cores):
        """Gives each estimate in minutes, with the truth."""
        self.queue(*minutes)
        coming, running = list(minutes), {}
        while coming or running:
            while coming and len(running) < cores:
                self.start(name := coming.pop(0))
                running[name] = self.clock[0] + MINUTE * minutes[name]
            name = min(running, key=running.get)
            self.wait(int(running.pop(name) - self.clock[0]))
            self.end(name)
        found = [(at, re.search(r"about (?:(\d+) h )?(\d+) min left", it)) for at, it in self.lines]
        return [
            (60 * int(it[1] or 0) + int(it[2]), (self.clock[0] - at) / MINUTE)
            for at, it in found
            if it
        ]


@pytest.fixture
def kept(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state/opkiln/logs/v1"


@pytest.fixture
def make_build(tmp_path, monkeypatch, capsys, kept):
    clock = [1000.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setenv("MAX_JOBS", "2")
    return lambda folder="a folder": Build(tmp_path / folder, clock, capsys)


@pytest.fixture
def build(make_build):
    return make_build()


def test_a_long_file_is_named_each_minute_and_is_no_measure_of_the_others(build):
    estimates = build.compile_all({"long.cu": 42, "a.cu": 2, "b.cu": 1, "c.cu": 2, "d.cu": 1}, 1)
    times = [1000, *(at for at, _ in build.lines), build.clock[0]]
    assert max(later - earlier for earlier, later in zip(times, times[1:])) <= MINUTE
    late = r"; running long.cu \(40 min \d\d s\); waiting: 4 for a core"
    assert any(re.search(late, it) for _, it in build.lines)
    assert all(guess <= truth + 3 for guess, truth in estimates), estimates


def test_a_first_build_is_estimated_from_its_own_files(build):
    minutes = {f"k{it}.cu": (2, 5, 3, 8, 4)[it % 5] for it in range(30)}
    estimates = [pair for pair in build.compile_all(minutes, 4) if pair[1] > 8]
    assert len(estimates) > 20
    assert all(0.6 < guess / truth < 1.4 for guess, truth in estimates), str(estimates)


def test_a_later_build_knows_each_files_usual_time_and_its_own_pace(make_build):
    minutes = {"a.cu": 2, "b.cu": 3, "long.cu": 20, "api.cpp": 1}
    with (first := make_build("first")).watcher.building("attn"):
        first.compile_all(minutes, 2)
    with (second := make_build("second")).watcher.building("attn"):
        estimates = second.compile_all({name: 2 * each for name, each in minutes.items()}, 2)
    assert any(
        re.search(r"long.cu \(10 min \d\d s, usually 20 min\)", it) for _, it in second.lines
    )
    assert estimates[0][0] == 22
    assert all(abs(guess - truth) < 3 for guess, truth in estimates if truth < 38), estimates


def test_there_is_no_estimate_while_more_files_may_come(build):
    build.ask("a.c", "b.c", "c.c", "d.c")
    for name in ("a.c", "b.c", "c.c"):
        build.start(name), build.wait(5 * MINUTE), build.end(name)
    build.start("d.c")
    assert "3 of 4 files done" in build.wait(MINUTE) and "left" not in build.lines[-1][1]
    build.tell(planned=[build.path(f"{it}.c") for it in "abcde"])
    assert "3 of 5 files done, 0 from the cache, 16 min so far, about 9 min" in build.wait(MINUTE)


def test_each_wait_has_its_reason(build):
    build.tell(planned=[build.path("later.c")])
    build.queue("a.cpp", "b.cpp", "c.cu", "d.cu", "e.cu", "f.cu")
    build.ask("g.cu"), build.tell(placeholder="g", source=build.path("g.cu"), object="")
    build.start("a.cpp", "precompiling"), build.start("b.cpp", "header")
    build.start("c.cu", executor="Slurm"), build.start("d.cu", "memory")
    build.start("e.cu", "other build"), build.job("a.cpp", bytes=1.5e9)
    assert build.wait(20).split("; ")[1:] == [
        "running torch's precompiled header (20 s, once for this torch), c.cu (20 s, on Slurm)",
        "waiting: 2 for memory, 1 for the build system, 1 for torch's precompiled header,"
        " 1 for the same compile in another build, 1 for the link",
        "the compilers hold 1.5 GB",
    ]


def test_the_end_says_what_came_from_where(build):
    with build.watcher.building("attn"):
        build.tell(planned=[build.path("unused.c")])
        build.queue("a.cu", "b.cu", "far.cu", "here.cu", "there.cu")
        build.ask("late.cu"), build.tell(placeholder="x", source=build.path("late.cu"), object="")
        build.tell(claimed=build.path("late.cu")), build.tell(left_out=build.path("late.cu"))
        build.tell(
            merged=build.path("both.cu"), **{"from": list(map(build.path, ["a.cu", "b.cu"]))}
        )
        build.start("both.cu"), build.job("both.cu", bytes=3e9)
        build.start("far.cu", executor="Slurm")
        build.end("here.cu", "local cache", 200), build.end("there.cu", "remote cache", 400)
        build.wait(40), build.end("far.cu"), build.wait(80)
        build.end("both.cu", members=["a.cu", "b.cu"])
    assert [line.split() for line in build.said().splitlines()] == [
        line.split()
        for line in [
            "opkiln: attn: 5 of 5 files done, 2 from the cache, in 2 min",
            "Files: 2 compiled here, 1 compiled on Slurm, 1 from the local cache,"
            " 1 from the remote cache, 1 deferred. 2 were merged into 1.",
            "The cache saved 10 min of compiling.",
            "The slowest, with their memory:",
            "2 min 3.0 GB a.cu and 1 more",
            "40 s far.cu",
            "`opkiln explain attn --timeline attn.html` draws this build.",
        ]
    ]


def test_a_build_that_starts_over_gains_nothing_from_its_own_objects(build):
    with build.watcher.building("attn"):
        build.compile_all({"a.cu": 2}, 1)
        build.progress.start_over()
        build.ask("a.cu"), build.end("a.cu", "local cache", 120)
    said = build.said()
    assert "1 of 1 files done, 0 from the cache" in said and "ran 2 times" in said
    assert "saved" not in said


def test_a_build_that_is_killed_has_left_its_record(build):
    with build.watcher.building("attn"):
        build.queue("a.cu"), build.start("a.cu"), build.wait(3 * MINUTE)
        ((record, _),) = logs.earlier_builds("attn")
    assert summary.outcome(record).endswith("is still running, or was killed after 3 min.")
    assert '<i class="cuda" style' in timeline.page(record)


def test_the_jobs_of_a_daemon_that_was_killed_stop(build):
    build.queue("a.cu"), build.start("a.cu"), build.wait(10 * MINUTE)
    build.daemon = 2
    build.start("a.cu")
    assert re.search(r"; running a.cu \(\d+ s\)$", build.wait(MINUTE))


@pytest.mark.parametrize("is_lazy", [False, True, None])
def test_a_long_build_suggests_lazy_with_its_gain_once_that_is_known(make_build, is_lazy):
    def hints(folder):
        build = make_build(folder)
        build.progress.is_lazy = is_lazy
        with build.watcher.building("attn"):
            build.compile_all({f"k{it}.cu": 2 for it in range(10)}, 2)
        return [line.split(" to compile. ") for _, line in build.lines if "--lazy" in line]

    first, second = hints("first"), hints("second")
    if is_lazy is not False:
        assert first == second == []
        return
    assert first[0][0] == second[0][0] == "opkiln: attn has 8 CUDA files yet"
    assert [hint[:32] for _, hint in first + second] == [
        "--lazy would not wait for those ",
        "--lazy could save up to 4 min no",
        "--lazy could save up to 8 min no",
    ]


def test_a_thousand_files_under_a_path_with_a_blank_are_listed_once(build, monkeypatch):
    names = [f"k {it}.cu" for it in range(1000)]
    paths = (build.path(name).replace(" ", "$ ") for name in names)
    rules = (f"build {path}.o: cuda_compile {path} || ready\n" for path in paths)
    (build.root / "build.ninja").write_text("".join(rules))
    read, texts = listings._text, []
    monkeypatch.setattr(listings, "_text", lambda path: texts.append(path) or read(path))
    build.ask(names[0])
    assert "0 of 1000 files done" in build.wait(20)
    for name in names[1:]:
        build.ask(name), build.end(name, "local cache", 1)
    assert "999 of 1000 files done, 999 from the cache" in build.wait(20)
    assert len(texts) == 1


@pytest.mark.parametrize("generator", ["Ninja", "Unix Makefiles"])
def test_cmake_tells_of_all_its_targets(tmp_path, generator):
    (project := tmp_path / "a b").joinpath("sub").mkdir(parents=True)
    top = "cmake_minimum_required(VERSION 3.18)\nset(CMAKE_C_COMPILER_FORCED ON)\nproject(p C)\n"
    (project / "CMakeLists.txt").write_text(f"{top}add_library(a a.c)\nadd_subdirectory(sub)\n")
    (project / "sub/CMakeLists.txt").write_text('add_library(b "b c.c")\n')
    sources = [project / "a.c", project / "sub/b c.c"]
    for source in sources:
        source.touch()
    subprocess.run(["cmake", "-G", generator, "-S", project, "-B", project / "out"], check=True)
    folder = project / "out" / ("" if generator == "Ninja" else "sub")
    assert sorted(listings.Listings().new_sources(str(folder))) == list(map(str, sources))


def test_a_name_cannot_steer_the_terminal_or_the_page(build):
    name = "<img src=x onerror='f()'>\"\x1b[2J\n\udcff.cu"
    with build.watcher.building("attn"):
        build.tell(notice="it has \x1b[2J")
        build.compile_all({name: 1}, 1)
    shown = "\n".join([*(line for _, line in build.lines), build.said()])
    assert "\x1b" not in shown and r"\x1b[2J\n\udcff.cu" in shown
    page = timeline.page(logs.earlier_builds("attn")[-1].record).encode().decode()
    assert "<img" not in page and "&lt;img src=x onerror=&#x27;f()&#x27;&gt;&quot;" in page


def test_logs_are_private_and_few(kept, monkeypatch):
    monkeypatch.setattr(logs, "_MOST_BUILDS", 3)
    monkeypatch.setattr(logs, "_MOST_BYTES", 1000)
    paths = []
    for age, size in enumerate([10, 10, 10, 10, 2000, 10]):
        log = logs.Log("../attn")
        log.keep(), log.write(b"x" * size), paths.append(log.path)
        os.utime(log.path, (age, age))
        assert set(kept.iterdir()) == set(paths[-3:] if age < 5 else paths[-1:])
    assert [stat.S_IMODE(it.stat().st_mode) for it in (kept, log.path)] == [0o700, 0o600]


def test_a_long_log_keeps_its_start_and_its_end(kept, monkeypatch):
    monkeypatch.setattr(logs, "_BYTES_OF_EACH_END", 100)
    log = logs.Log("attn")
    log.write(b"first\n"), log.keep()
    for last in (b"one error", b"another error"):
        for _ in range(50):
            log.write(b"noise\n" * 5)
        log.write(last), log.flush()
        text = log.path.read_bytes()
        assert text.startswith(b"first\n") and text.endswith(last) and len(text) < 250
        assert text.count(b"has left out") == 1 and not log.is_whole


def test_a_build_outlives_a_log_that_cannot_be_written(build, kept):
    kept.parent.mkdir(parents=True), kept.touch()
    with build.watcher.building("attn"):
        build.compile_all({"a.cu": 1}, 1)
    assert "1 of 1 files done" in build.said()
    assert build.watcher.where_output_is() == "Its output could not be kept. -v shows it"


def test_a_record_of_version_1_is_read_and_others_are_passed_over(kept):
    kept.mkdir(parents=True)
    text = Path(shutil.copy(FIXTURES / "v1/build_record.json", kept / "attn.1.json")).read_text()
    others = [text[:200], "[]", text.replace('"version": 1', '"version": 2')]
    others += [text.replace('"built"', '"melted"'), text.replace('"restarts": []', '"restarts": 1')]
    for number, other in enumerate(others):
        (kept / f"attn.other{number}.json").write_text(other)
    ((record, _),) = logs.earlier_builds("attn")
    assert summary.counts(record.files) == "3 of 3 files done, 1 from the cache"
    assert "a.cu and 1 more" in timeline.page(record)
