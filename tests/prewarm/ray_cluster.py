"""A real Ray cluster of a head and three workers, whose opkiln is not where the user's is.

Ray's head looks for cloud metadata servers and posts reports even with statistics off. So every
process of Ray's, a driver too, must run in this cluster's namespace, which has only loopback.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import opkiln
from prewarm.cluster import CORES, IsolatedCluster
from support import toolchains
from support.node import Node

HEAD = "127.0.0.2"  # Ray takes 127.0.0.1 for a request to find a better address.
MEMORY = 2 << 30  # That a worker claims for each core.

# As on Kubernetes, the head runs no tasks.
BOOT = """
    ip link set lo up
    ray get-auth-token --generate > /dev/null
    mkdir hidden own package
    mount --bind "$PACKAGE" package
    start="ray start --object-store-memory=80000000 --include-log-monitor=false --num-gpus=0"
    $start --head --node-ip-address=$HEAD --num-cpus=0 --include-dashboard=false --no-monitor \
      --memory=1000000 --disable-usage-stats --ray-client-server-port=10001 \
      --temp-dir="$RAY_TMPDIR/ray"
    for number in 0 1 2; do
      mkdir -p own-n$number/site own-n$number/tmp
      ln -s "$PWD/package" own-n$number/site/opkiln
      PYTHONPATH="$PWD/own/site:$PYTHONPATH" PATH="$PWD/own/bin:$PATH" TMPDIR="$PWD/own/tmp" \
        unshare --mount sh -ec 'mount -t tmpfs none hidden; mount -t tmpfs none "$PACKAGE"
          mount --bind own-$0 own; exec "$@"' n$number \
        $start --address=$HEAD:6379 --node-ip-address=127.0.0.1$number --num-cpus=$CORES \
          --memory=$MEMORY --min-worker-port=2${number}000 --max-worker-port=2${number}999
    done
    touch booted
    sleep infinity &
    wait
"""


def ray_packages():
    return toolchains.packages("ray", "ray[client]==2.60.0")


class RayCluster(IsolatedCluster):
    """A worker has `own/bin` first on its PATH, and finds opkiln in `own/site`."""

    def __init__(self, folder, cores=CORES, **variables):
        packages = ray_packages()
        # Its sockets' paths would be too long under pytest's folder.
        self._sessions = tempfile.mkdtemp(prefix="ray", dir="/tmp")
        self.user_settings = {
            "HOME": folder,
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": packages,
            "OPKILN_EXECUTOR": "ray",
            "RAY_ADDRESS": f"{HEAD}:6379",
            "RAY_AUTH_MODE": "token",
            "RAY_TMPDIR": self._sessions,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        }
        login = Node(folder, **self.user_settings, **variables)
        login.env.update(
            PATH=f"{login.env['PATH']}:{login.folder}/bin",
            PACKAGE=Path(opkiln.__file__).parent,
            HEAD=HEAD,
            CORES=cores,
            MEMORY=MEMORY * cores,
            RAY_ADDRESS=None,
            PYTHONDONTWRITEBYTECODE=None,  # Each of its processes would compile Ray again.
            RAY_memory_monitor_refresh_ms=0,  # Other tests' memory is not to kill our tasks.
        )
        launcher = f"#!{sys.executable}\nfrom ray.scripts.scripts import main\nmain()\n"
        login.write("bin/ray", launcher).chmod(0o755)
        # With this file, the head does not ask the network which cloud it is in.
        login.write("ray_bootstrap_config.yaml", "provider: {type: local}\n")
        super().__init__(login, BOOT)

    def stop(self):
        super().stop()
        shutil.rmtree(self._sessions, ignore_errors=True)
