"""A real Slurm with three nodes, in network and process namespaces of its own."""

import os
import re
import secrets
import socket
import subprocess
import sys
from pathlib import Path

from prewarm.cluster import CORES, NODES, IsolatedCluster
from support.node import Node, wait_until
from support.toolchains import installed

SCRIPT = Path(__file__).parents[2] / "packaging/slurm/prewarm.sbatch"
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
    mkdir hidden own
    for node in {" ".join(NODES)}; do
      mkdir own-$node
      unshare --mount sh -ec 'mount -t tmpfs none hidden; mount --bind own-$0 own
        exec slurmd -D -N $0 -d "$(command -v slurmstepd)"' $node &
    done
    touch booted
    wait
"""


class Cluster(IsolatedCluster):
    """Each node has its own store."""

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
        names = ("PATH", "LD_LIBRARY_PATH", "SLURM_CONF")
        self.user_settings = {name: self.login.env[name] for name in names}
        self.user_settings["OPKILN_EXECUTOR"] = "slurm"
        super().__init__(self.login, BOOT)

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
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_CPU_Memory",
            "DefMemPerCPU": 4000,
            "SlurmdParameters": "config_overrides",
            "SchedulerParameters": "batch_sched_delay=0",
            "StateSaveLocation": self.folder / "state",
            "SlurmctldPidFile": self.folder / "slurmctld.pid",
            "SlurmdPidFile": self.folder / "%n.pid",
            "SlurmdSpoolDir": self.folder / "spool-%n",
        }
        lines = [f"{name}={value}" for name, value in settings.items()]
        for port, name in enumerate(NODES, 17001):
            address = f"NodeHostname={host} NodeAddr={ADDRESS} Port={port}"
            lines.append(f"NodeName={name} {address} CPUs={CORES} RealMemory={4000 * CORES}")
        lines.append("PartitionName=all Nodes=ALL Default=YES State=UP\n")
        self.login.write("slurm.conf", "\n".join(lines))
        self.login.write("cgroup.conf", "CgroupPlugin=cgroup/v1\n")

    def _is_up(self):
        if not super()._is_up():
            return False
        return self.run("sinfo", "-hN", "-o%T", status=None).stdout.split() == ["idle"] * len(NODES)

    def jobs(self):
        return self.run("squeue", "-h", "-o%T").stdout.split()

    def steps(self):
        return self.run("squeue", "-h", "--steps", "-o%j").stdout.split()

    def allocate(self):
        said = self.run("salloc", "--no-shell", "--nodes=1", f"--cpus-per-task={CORES}").stderr
        return re.search(r"Granted job allocation (\d+)", said)[1]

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


def nodes_under(stores, **settings):
    return [Node(stores / name, **settings) for name in NODES]
