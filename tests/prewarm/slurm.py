"""A real Slurm with three nodes, in network and process namespaces of its own."""

import os
import secrets
import socket
import subprocess
import sys
from pathlib import Path

from support.node import Node, wait_until
from support.toolchains import installed

SCRIPT = Path(__file__).parents[2] / "packaging/slurm/prewarm.sbatch"
NODES = ("n0", "n1", "n2")
ADDRESS = "10.77.0.1"

# Unpacked and not installed, so that the machine gains no service.
UNPACK = """
    mkdir -p "$1/debs/partial" && cd "$1"
    fetch() {
      apt-get install -qq -y --download-only --reinstall --no-install-recommends \
        -o Debug::NoLocking=1 -o APT::Sandbox::User="$(id -un)" \
        -o Dir::Cache::archives="$PWD/debs" \
        iproute2 munge slurm-client slurm-wlm-basic-plugins slurmctld slurmd
    }
    fetch || { apt-get update -qq && fetch; }
    for package in debs/*.deb; do dpkg-deb -x "$package" .; done
    for program in usr/sbin/*-wlm; do [ ! -e "$program" ] || mv "$program" "${program%-wlm}"; done
"""

# Slurm resolves no address on a machine that has only loopback.
BOOT = f"""
    ip link set lo up
    ip link add name here type veth peer name there
    ip address add {ADDRESS}/24 dev here
    ip link set here up
    ip link set there up
    munged --foreground --force --socket=munge.socket --key-file=munge.key --pid-file=munge.pid \
      --seed-file=munge.seed &
    until [ -S munge.socket ]; do sleep 0.05; done
    slurmctld -D &
    until scontrol ping; do sleep 0.1; done
    for node in {" ".join(NODES)}; do slurmd -D -N $node -d "$(command -v slurmstepd)" & done
    touch booted
    wait
"""


class Cluster:
    """Each node has its own store. Keyword arguments in capitals are variables for a job."""

    def __init__(self, folder):
        root = installed("slurm", ["sh", "-ec", UNPACK, "sh"])
        (plugins,) = root.glob("usr/lib/*/slurm-wlm")
        programs = [Path(sys.executable).parent, *root.glob("usr/*bin"), *root.glob("*bin")]
        self.login = Node(
            folder,
            PATH=":".join(map(str, [*programs, os.environ["PATH"]])),
            LD_LIBRARY_PATH=f"{plugins}:{plugins.parent}:{root}/usr/lib",
            SLURM_CONF=Path(folder) / "slurm.conf",
        )
        self.folder = self.login.folder
        self._configure(plugins)
        as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
        namespaces = ["--net", "--pid", "--fork", "--kill-child", "--mount-proc", *as_root]
        boot = self.login.write("boot", "exec >boot.log 2>&1\n" + BOOT)
        self._process = self.login.start("unshare", *namespaces, "sh", "-e", boot)
        try:
            wait_until(self._is_up, pause=0.3)
        except BaseException:
            self.stop()
            raise

    def _configure(self, plugins):
        self.login.write("munge.key", secrets.token_hex(64)).chmod(0o600)
        prolog = '#!/bin/sh\necho "export OPKILN_CACHE_DIR=$STORES/$SLURMD_NODENAME/store"\n'
        self.login.write("prolog", prolog).chmod(0o755)
        host = socket.gethostname().split(".")[0]
        settings = {
            "ClusterName": "test",
            "SlurmctldHost": f"{host}({ADDRESS})",
            "SlurmUser": "root",
            "AuthInfo": f"socket={self.folder}/munge.socket",
            "PluginDir": plugins,
            "PlugStackConfig": "/dev/null",
            "MailProg": "/bin/true",
            "MpiDefault": "none",
            "ProctrackType": "proctrack/linuxproc",
            "TaskPlugin": "task/none",
            "TaskProlog": self.folder / "prolog",
            "SlurmdParameters": "config_overrides",
            "SchedulerParameters": "batch_sched_delay=0",
            "StateSaveLocation": self.folder / "state",
            "SlurmctldPidFile": self.folder / "slurmctld.pid",
            "SlurmdPidFile": self.folder / "%n.pid",
            "SlurmdSpoolDir": self.folder / "spool-%n",
        }
        lines = [f"{name}={value}" for name, value in settings.items()]
        for port, name in enumerate(NODES, 17001):
            lines.append(f"NodeName={name} NodeHostname={host} NodeAddr={ADDRESS} Port={port}")
        lines.append("PartitionName=all Nodes=ALL Default=YES State=UP\n")
        self.login.write("slurm.conf", "\n".join(lines))
        self.login.write("cgroup.conf", "CgroupPlugin=cgroup/v1\n")

    def _is_up(self):
        log = self.folder / "boot.log"
        assert self._process.poll() is None, log.read_text() if log.exists() else "no namespaces"
        if not (self.folder / "booted").exists():
            return False
        return self.run("sinfo", "-hN", "-o%T", status=None).stdout.split() == ["idle"] * len(NODES)

    def run(self, *command, **options):
        enter = ["nsenter", f"--target={self._process.pid}", "--net"]
        enter += [] if os.geteuid() == 0 else ["--user", "--preserve-credentials"]
        return self.login.run(*enter, *command, **options)

    def sbatch(self, script, *arguments, stores, **options):
        """Runs a batch script on all nodes, whose stores go under `stores`."""
        output = self.folder / f"{secrets.token_hex(4)}.out"
        submit = ["sbatch", "--parsable", f"--nodes={len(NODES)}", f"--output={output}"]
        job = self.run(*submit, script, *arguments, STORES=stores, **options).stdout.strip()
        state = ["squeue", "-h", "--states=all", f"--jobs={job}", "-o%T"]
        waiting = ("PENDING", "CONFIGURING", "RUNNING", "COMPLETING")
        wait_until(lambda: self.run(*state).stdout.strip() not in waiting, seconds=600, pause=0.3)
        return subprocess.CompletedProcess(
            script, int(self.run(*state).stdout.strip() != "COMPLETED"), output.read_text()
        )

    def stop(self):
        self._process.kill()
        self._process.communicate()


def nodes_under(stores, **settings):
    return [Node(stores / name, **settings) for name in NODES]
