"""A team store behind a slow link, against what that link allows."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import report, timed
from support.extensions import Project, source
from support.node import Node
from team.ops import daemon_peak, write_large_op
from team.servers import ScriptedServer

ROUND_TRIP = 0.05


class Team:
    def __init__(self, folder):
        self.folder, self.server, self.nodes = Path(folder), ScriptedServer(), []
        Node(folder).opkiln("keygen", "team")

    def node(self, publishes):
        key = "OPKILN_SIGNING_KEY" if publishes else "OPKILN_TRUSTED_KEYS"
        settings = {key: self.folder / ("team.key" if publishes else "team.pub")}
        home = self.folder / str(len(self.nodes))
        self.nodes.append(Node(home, OPKILN_REMOTE=self.server.url, **settings))
        return self.nodes[-1]

    def stop(self):
        for node in self.nodes:
            node.stop()
        self.server.stop()


def show_large_artifact(team):
    size, rate = 300_000_000, 100_000_000 / 8
    builder, node = team.node(True), team.node(False)
    path = write_large_op(builder, size)
    builder.opkiln("prewarm", path, OPKILN_REMOTE=None)
    team.server.bytes_per_second = rate
    sent = timed(lambda: builder.opkiln("prewarm", path))()
    report("publishing 300 MB at 100 Mbit/s", sent, "the link", size / rate, 0.85)
    loaded = timed(lambda: node.python(f"import opkiln; opkiln.load_op('{path}')"))()
    assert node.stats()["remote_hits"] == 1
    report("loading it", loaded, "the link", size / rate, 0.85)
    print(f"  the daemon's peak: {daemon_peak(node) >> 20} MiB")


def show_many_objects(team):
    """The link differs, so each object is fetched. Loopback shows all that is not round trips."""
    names = [f"part{n}.cpp" for n in range(80)]

    def load(publishes, number):
        project = Project(team.node(publishes))
        for n, name in enumerate(names):
            project.write(name, f"int part{n};")
        project.write("main.cpp", source(0))
        taken = timed(lambda: project.answer("main.cpp", *names, ldflags=[f"-Wl,-O{number}"]))()
        assert publishes or project.node.stats()["remote_hits"] == len(names) + 1
        return taken

    load(True, 0)
    near = load(False, 1)
    team.server.script = lambda _: time.sleep(ROUND_TRIP)
    report("80 objects at 50 ms", load(False, 2) - near, "20 round trips", 20 * ROUND_TRIP, 1)


def show_racing_publishers(team):
    nodes = [team.node(True) for _ in range(24)]
    for number, node in enumerate(nodes):
        node.write("op.cpp", '#include "n.h"\nextern "C" int n() { return N; }')
        node.write("n.h", f"#define N {number}")
        node.opkiln("prewarm", "op.cpp", OPKILN_REMOTE=None)
    team.server.script = lambda _: time.sleep(0.02)
    with ThreadPoolExecutor(len(nodes)) as pool:
        taken = timed(lambda: list(pool.map(lambda it: it.opkiln("prewarm", "op.cpp"), nodes)))()
    each = len(team.server.seen) / len(nodes)
    assert len(nodes[0].report("ls", "--remote")) == len(nodes)
    verdict = "met" if each < 30 else "MISSED"
    print(
        f"24 racing publishers: {each:.1f} requests each, in {taken:.1f} s (target 30: {verdict})"
    )


def main():
    for show in (show_large_artifact, show_many_objects, show_racing_publishers):
        with tempfile.TemporaryDirectory() as folder:
            team = Team(folder)
            try:
                show(team)
            finally:
                team.stop()


main()
