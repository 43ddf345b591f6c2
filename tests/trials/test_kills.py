"""SIGKILL at random moments, under concurrent loads, eviction and uploads."""

import os
import random
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from support.compilers import is_running
from support.loads import long_trial
from support.node import wait_until

# Each op has 16 KiB of its own that do not compress, so that a small store must evict.
SOURCE = """
struct Noise { unsigned words[4096]; };
constexpr Noise make_noise(Noise noise = {}, unsigned state = N) {
  for (unsigned& word : noise.words) word = state = state * 1664525 + 1013904223;
  return noise;
}
extern "C" unsigned word(int index) {
  static constexpr Noise noise = make_noise();
  return noise.words[index];
}
"""

CLIENT = """
import random, sys, opkiln
choose = random.Random(sys.argv[1])
while True:
    number = choose.randrange(int(sys.argv[2]))
    try:
        word = opkiln.load_op("noise.cpp", defines={"N": number}).word(0)
    except opkiln.Error as error:
        assert "was killed" in str(error), error
    else:
        assert word == (number * 1664525 + 1013904223) % 2**32
        with open("loaded", "a") as loaded:
            print(number, file=loaded)
"""


def children_of(pid):
    found = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            found += map(int, listing.read_text().split())
    return found


class Trial:
    def __init__(self, node, seed, ops):
        self.node, self.random, self.ops = node, random.Random(seed), ops
        self.workers, self.kills = set(), {"client": 0, "daemon": 0, "worker": 0}
        self.source = node.write("noise.cpp", SOURCE)
        node.write("loaded", "")
        self.clients = [self.start_client() for _ in range(3)]

    def start_client(self):
        return self.node.start(sys.executable, "-c", CLIENT, self.random.random(), self.ops)

    def loaded(self):
        return (self.node.folder / "loaded").read_text().split()

    def kill_one(self):
        victim = self.random.choice(list(self.kills))
        daemon = wait_until(lambda: self.node.report("daemon", "status", status=None)["pid"])
        time.sleep(self.random.uniform(0, 0.1))
        workers = children_of(daemon)
        self.workers.update(workers)
        if victim == "client" or (victim == "worker" and not workers):
            victim = "client"
            self.end(self.clients.pop(self.random.randrange(len(self.clients))))
            self.clients.append(self.start_client())
        else:
            with suppress(ProcessLookupError):
                os.kill(daemon if victim == "daemon" else workers[0], signal.SIGKILL)
        self.kills[victim] += 1

    def end(self, client):
        client.kill()
        errors = client.communicate()[1]
        assert client.returncode == -signal.SIGKILL, errors

    def check_all_are_served_by(self, node):
        code = f"""
            import opkiln
            for number in {sorted(set(self.loaded()))}:
                opkiln.load_op({str(self.source)!r}, defines={{"N": number}})
        """
        node.python(code, OPKILN_NO_COMPILE=1)

    def run(self, rounds):
        try:
            for _ in range(rounds):
                self.kill_one()
                before = len(self.loaded())
                wait_until(lambda before=before: len(self.loaded()) > before)
        finally:
            for client in self.clients:
                client.kill()
        for client in self.clients:
            self.end(client)
        self.node.stop()
        wait_until(lambda: not any(map(is_running, self.workers)))
        self.node.opkiln("verify")
        print(f"{len(self.loaded())} loads; kills: {self.kills}")


@pytest.fixture(params=[25, long_trial(500)])
def rounds(request):
    return request.param


def test_kills_under_eviction_and_uploads(make_node, tmp_path, rounds):
    team = {
        "OPKILN_REMOTE": f"file://{tmp_path}/team",
        "OPKILN_TRUSTED_KEYS": str(tmp_path / "k.pub"),
    }
    node = make_node(
        OPKILN_MAX_SIZE="300K",
        OPKILN_SIGNING_KEY=str(tmp_path / "k.key"),
        TMPDIR=str(tmp_path),
        **team,
    )
    node.opkiln("keygen", tmp_path / "k")
    trial = Trial(node, 1, 2 * rounds)
    trial.run(rounds)
    node.opkiln("prewarm", "cpu_adam")  # Returns once the queue of uploads is empty.
    trial.check_all_are_served_by(make_node(**team))


def test_kills_lose_no_build_that_a_client_was_given(make_node, tmp_path, rounds):
    node = make_node(TMPDIR=str(tmp_path))
    trial = Trial(node, 2, 10**6)
    trial.run(rounds)
    trial.check_all_are_served_by(node)
