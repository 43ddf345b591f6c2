"""Team stores on loopback: real ones, and one that misbehaves to order."""

import contextlib
import copy
import getpass
import http.server
import json
import os
import random
import shutil
import socket
import struct
import subprocess
import threading
import time
import urllib.error
import urllib.request
import zlib
from pathlib import Path

from support.node import wait_until
from support.toolchains import conda_package

TOKEN = "token-7f3a9c"
PASSWORD = "password-51be0d"
S3_SECRET = "secret-c48d2e"
RESET = "reset"


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for _ in range(count)
        ]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Nginx:
    """WebDAV over TLS and in plain, behind a bearer token, or a password under /basic."""

    def __init__(self, folder, location=""):
        """A `location` of the caller's gets none of the usual WebDAV settings."""
        self.location = location
        self.folder = Path(folder)
        self.root = self.folder / "root"
        self.root.mkdir(parents=True)
        self.port, self.plain_port = free_ports(2)
        self.ca = self.folder / "ca.pem"
        make_certificate = (
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 "
            "-subj /CN=test -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out ca.pem"
        )
        subprocess.run(make_certificate.split(), cwd=folder, capture_output=True, check=True)
        (self.folder / "users").write_text(f"me:{{PLAIN}}{PASSWORD}\n")
        (self.folder / "nginx.conf").write_text(self._configuration())
        self.start()

    def _configuration(self):
        user = f"user {getpass.getuser()};" if os.geteuid() == 0 else ""
        temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        webdav = "root root; dav_methods PUT DELETE; autoindex on;"
        webdav += "create_full_put_path on; client_max_body_size 600m;"
        return f"""
            {user} daemon off; pid nginx.pid; worker_processes 2; events {{}}
            http {{
              {" ".join(f"{name}_temp_path {name};" for name in temporary)}
              log_format brief '$request_method $uri $status';
              access_log access.log brief;
              server {{
                listen 127.0.0.1:{self.port} ssl;
                listen 127.0.0.1:{self.plain_port};
                ssl_certificate ca.pem; ssl_certificate_key key.pem;
                {self.location or webdav}
                location / {{ if ($http_authorization != "Bearer {TOKEN}") {{ return 401; }} }}
                location /basic {{ auth_basic ops; auth_basic_user_file users; }}
              }}
            }}"""

    def start(self):
        program = shutil.which("nginx") or "/usr/sbin/nginx"
        self.process = subprocess.Popen(
            [program, "-p", self.folder, "-c", "nginx.conf", "-e", "error.log"]
        )
        wait_until(lambda: is_listening(self.port))

    def stop(self):
        self.process.terminate()
        self.process.wait()

    def settings(self, prefix, tls=True):
        origin = f"https://127.0.0.1:{self.port}" if tls else f"http://127.0.0.1:{self.plain_port}"
        return {
            "OPKILN_REMOTE": f"{origin}/{prefix}",
            "OPKILN_REMOTE_TOKEN": TOKEN,
            "OPKILN_REMOTE_CA": str(self.ca),
        }

    def requests(self):
        return (self.folder / "access.log").read_text().splitlines()


class SeaweedS3:
    """The bucket `ops`, with the users `writer` and `reader`, neither of whom may list it, and
    `operator`, who may."""

    def __init__(self, folder):
        folder = Path(folder)
        identities = [
            {
                "name": name,
                "credentials": [{"accessKey": name, "secretKey": S3_SECRET}],
                "actions": actions,
            }
            for name, actions in (
                ("writer", ["Read", "Write"]),
                ("reader", ["Read"]),
                ("operator", ["Read", "Write", "List"]),
            )
        ]
        (folder / "s3.json").write_text(json.dumps({"identities": identities}))
        names = [
            f"{part}.port{kind}"
            for part in ("master", "volume", "filer", "s3")
            for kind in ("", ".grpc")
        ]
        self.ports = ports = dict(zip(names, free_ports(len(names))))
        self.port = ports["s3.port"]
        options = (
            "server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false "
            "-master.volumeSizeLimitMB=64 -volume.max=32 -volume.preStopSeconds=0 "
            "-s3 -s3.config=s3.json -s3.ip.bind=127.0.0.1 -s3.port.iceberg=0 "
            "-filer.localSocket=filer.sock -s3.localSocket=s3.sock"
        )
        with open(folder / "log", "w") as log:
            self.process = subprocess.Popen(
                [conda_package("seaweedfs", "4.18") / "bin/weed", *options.split()]
                + [f"-{name}={port}" for name, port in ports.items()],
                cwd=folder,
                stdout=log,
                stderr=log,
            )
        self.log = folder / "log"

    def wait_until_writable(self):
        """A new cluster makes no volume in its first 15 seconds."""
        wait_until(lambda: self.process.poll() is not None or is_listening(self.port), 120)
        assert self.process.poll() is None, self.log.read_text()
        wait_until(self._fill_bucket, 120)

    def _fill_bucket(self):
        url = f"http://127.0.0.1:{self.ports['filer.port']}/buckets/ops/ready"
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(urllib.request.Request(url, bytes(1 << 20), method="PUT")):
                return True
        except urllib.error.URLError:
            return False

    def stop(self):
        self.process.kill()
        self.process.wait()
        for name, port in self.ports.items():
            Path(f"/tmp/seaweedfs-{name.split('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)

    def settings(self, prefix):
        return {
            "OPKILN_REMOTE": f"s3://ops/{prefix}",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": "writer",
            "AWS_SECRET_ACCESS_KEY": S3_SECRET,
        }


class ScriptedServer(http.server.ThreadingHTTPServer):
    """Keeps objects in memory. `script(request)` sees each request first, and may answer it by
    returning a status, headers and perhaps a body. It may also return RESET, or set the request's
    `cut_after` to a number of bytes."""

    daemon_threads, request_queue_size = True, 256
    bytes_per_second = None

    def __init__(self, script=lambda request: None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script = script
        self.objects = {}
        self.seen = []
        self.stopping = threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self):
        self.stopping.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients that give up are part of the script."""


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def _serve(self):
        self.body = b"".join(
            map(self.rfile.read, self._paced(int(self.headers.get("Content-Length", 0))))
        )
        request = copy.copy(self)  # This one serves the connection's next request too.
        request.cut_after = None
        self.server.seen.append(request)
        scripted = self.server.script(request)
        if scripted == RESET:
            return self._reset()
        status, headers, reply = (*(scripted or self._usual_answer()), b"")[:3]
        self.send_response(status)
        for name, value in {"Content-Length": len(reply), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        rest = memoryview(reply)[: request.cut_after]
        for size in self._paced(len(rest)):
            self.wfile.write(rest[:size])
            rest = rest[size:]
        self.close_connection = request.cut_after is not None or "Content-Length" in headers

    def _usual_answer(self):
        objects = self.server.objects
        if self.command == "PUT":
            objects[self.path] = self.body
            return 201, {}
        if self.command != "GET":
            return 405, {}
        if not (stored := objects.get(self.path)):
            return 404, {}
        tag = f'"{len(stored)}-{zlib.crc32(stored[-4096:])}"'
        if self.headers["If-Range"] == tag:
            return 206, {"ETag": tag}, stored[int(self.headers["Range"][6:-1]) :]
        return 200, {"ETag": tag}, stored

    def _paced(self, total):
        """The sizes of the pieces, each when the link would have carried it."""
        start = time.monotonic()
        for done in range(0, total, 1 << 16):
            size = min(1 << 16, total - done)
            if rate := self.server.bytes_per_second:
                time.sleep(max(0, start + (done + size) / rate - time.monotonic()))
            yield size

    def _reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        os.close(self.connection.detach())
        self.close_connection = True

    do_GET = do_PUT = do_POST = do_DELETE = _serve

    def log_message(self, *_):
        pass


def unreliable(share, delay=0, seed=0):
    """A script that resets, cuts or throttles that share of the requests."""
    dice = random.Random(seed)

    def script(request):
        time.sleep(delay)
        fault = dice.choice(["reset", "cut", 429, 503]) if dice.random() < share else None
        request.cut_after = dice.randrange(64) if fault == "cut" else None
        return RESET if fault == "reset" else isinstance(fault, int) and (fault, {})

    return script
