"""Team stores on loopback: real ones, and one that misbehaves to order."""

import contextlib
import getpass
import http.server
import json
import os
import shutil
import socket
import subprocess
import threading
import urllib.error
import urllib.request
from pathlib import Path

from support.node import wait_until
from support.toolchains import conda_package

TOKEN = "token-7f3a9c"
PASSWORD = "password-51be0d"
S3_SECRET = "secret-c48d2e"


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

    def __init__(self, folder):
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
                root root; dav_methods PUT; create_full_put_path on; client_max_body_size 600m;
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
    """The bucket `ops`, with the users `writer` and `reader`, neither of whom may list it."""

    def __init__(self, folder):
        folder = Path(folder)
        identities = [
            {
                "name": name,
                "credentials": [{"accessKey": name, "secretKey": S3_SECRET}],
                "actions": actions,
            }
            for name, actions in (("writer", ["Read", "Write"]), ("reader", ["Read"]))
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
    returning a status, headers and perhaps a body."""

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
    def _serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append(self)
        reply = b""
        if scripted := self.server.script(self):
            status, headers, reply = (*scripted, b"")[:3]
        elif self.command == "PUT":
            self.server.objects[self.path] = body
            status, headers = 201, {}
        else:
            reply = self.server.objects.get(self.path, b"")
            status, headers = 200 if reply else 404, {}
        self.send_response(status)
        for name, value in {"Content-Length": len(reply), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_PUT = _serve

    def log_message(self, *_):
        pass
