"""Submits opkiln's compiles to a Ray cluster. ray_driver.cpp starts it with a private folder.

Each connection to the socket in that folder is one task, and closing it cancels the task. An order
is the fields of `Order`, with NULs between them. Each answer is lines of NAME=VALUE.
"""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import logging
import os
import signal
import socket
import sys
import threading
import time
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Callable, NamedTuple, NoReturn

NO_RAY_STATUS = 3
IDLE_SECONDS = 15
OLDEST_RAY = (2, 49)  # The first that can keep a task off some nodes.
REFUSED_TOKEN = (
    "the cluster refused our token, or wants one. Set RAY_AUTH_MODE=token, and put the cluster's "
    "in RAY_AUTH_TOKEN or ~/.ray/auth_token."
)

if importlib.util.find_spec("ray") is None:
    sys.exit(NO_RAY_STATUS)

# Ray's threads inherit this. Its own handler could not run while it waits for the cluster.
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
# Under `uv run`, Ray would upload the working directory and have each worker install the project.
os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
# Ray offers a refused token this many times, a second apart.
os.environ.setdefault("RAY_NUM_REDIS_GET_RETRIES", "3")

import ray  # noqa: E402
import ray_task  # noqa: E402


class Order(NamedTuple):
    cores: str
    memory: str
    excluded_nodes: str
    identity: str
    command: str
    request_file: str
    reply_file: str


def fail(message: str) -> NoReturn:
    print("\nopkiln:", *message.split(), flush=True)
    os._exit(1)


def in_background(work: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


def check_address(address: str) -> None:
    """Ray would start a cluster of its own for "local", and try a closed port for minutes."""
    host, _, port = address.replace("ray://", "", 1).rpartition(":")
    if address.startswith("ray://") and not port.isdigit():
        host, port = address[len("ray://") :], "10001"
    if not host or "/" in host or not port.isdigit():
        fail(
            "RAY_ADDRESS is not the address of a cluster's head. Set it to ray://HOST:10001, or on "
            "one of the cluster's nodes to HOST:6379 or auto."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, ValueError, OverflowError) as error:
        fail(f"nothing answers at {address} ({error}). Start the cluster, or correct RAY_ADDRESS.")


def explain(error: BaseException, address: str) -> str:
    causes = [error]
    while cause := causes[-1].__cause__ or causes[-1].__context__:
        causes.append(cause)
    said = " ".join(f"{type(each).__name__} {each}" for each in causes).lower()
    if "authenticat" in said:
        return REFUSED_TOKEN
    if "version mismatch" in said:
        remedy = "Use the cluster's versions of Ray and Python."
    elif address.startswith("ray://"):
        remedy = "Check the port in RAY_ADDRESS, the token, and that both ends have ray[client]."
    else:
        remedy = "Check RAY_ADDRESS. From outside the cluster, it must be ray://HOST:10001."
    return f"Ray cannot connect to {address}: {str(error).strip()[-600:].rstrip('.')}. {remedy}"


def fail_if_refused(record: logging.LogRecord) -> bool:
    """For ray://, only a debug message tells a refused token from a server that is not ready."""
    if "authenticat" in record.getMessage().lower():
        fail(REFUSED_TOKEN)
    return False


def connect() -> None:
    if tuple(map(int, ray.__version__.split(".")[:2])) < OLDEST_RAY:
        fail(f"Ray {ray.__version__} is too old. Upgrade it and the cluster to 2.49 or later.")
    address = os.environ.get("RAY_ADDRESS") or "auto"  # Unlike None, this never starts a cluster.
    if address != "auto":
        check_address(address)
    client_log = logging.getLogger("ray.util.client.worker")
    client_log.setLevel(logging.DEBUG)
    client_log.addFilter(fail_if_refused)
    try:
        ray.init(address, log_to_driver=False, logging_level="ERROR")
    except Exception as error:
        fail(explain(error, address))
    client_log.setLevel(logging.NOTSET)
    client_log.removeFilter(fail_if_refused)
    ray.cloudpickle.register_pickle_by_value(ray_task)


def why_infeasible(order: Order) -> str:
    """Ray would keep such a task for ever. A cluster with no workers may be about to get some."""
    workers = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    left = [node["Resources"] for node in workers if node["NodeID"] not in order.excluded_nodes]
    cores, memory = int(order.cores), int(order.memory)
    if not workers or any(it["CPU"] >= cores and it.get("memory", 0) >= memory for it in left):
        return ""
    if not left:
        return "no other worker is left. Give the workers this machine's opkiln and compilers."
    return f"no worker has {cores} CPU and {memory / 2**30:.3g} GiB of memory. Add a larger one."


class Task:
    def __init__(self, connection: socket.socket, order: Order) -> None:
        self._connection = connection
        self._order = order
        self.worker: ray_task.Worker | None = None

    def tell(self, event: str, worker: ray_task.Worker | None = None, why: str = "") -> None:
        fields = {"event": event, **(worker._asdict() if worker else {}), "why": why[-1000:]}
        lines = "".join(f"\n{name}={' '.join(value.split())}" for name, value in fields.items())
        with contextlib.suppress(OSError):  # It has been cancelled.
            self._connection.send(lines.encode(errors="replace"))

    def finish(self, outcome: Future[tuple[ray_task.Worker, bytes | None]]) -> None:
        try:
            worker, reply = outcome.result()
            if reply is None:
                self.tell("unfit", worker, "opkiln is missing, or differs from ours")
            elif self._connection.fileno() >= 0:  # Else the file may be a later try's by now.
                Path(self._order.reply_file).write_bytes(reply)
                self.tell("done", worker)
        except ray.exceptions.OutOfMemoryError:
            self.tell("out_of_memory", why="Ray killed the task for lack of memory")
        except ConnectionError as error:
            fail(str(error))  # The next try starts another driver.
        except BaseException as error:
            self.tell("lost", why=f"the task was lost ({type(error).__name__}: {error})")


class Driver:
    def __init__(self) -> None:
        self._function = ray.remote(ray_task.compile_on_worker)
        log = ray.remote(ray_task.StartLog).options(
            num_cpus=0,
            resources={"node:__internal_head__": 0.001},  # Workers come and go.
            max_concurrency=4,
            max_restarts=-1,
        )
        self._log = log.remote()
        self._tasks: dict[int, Task] = {}
        self._last_end = time.monotonic()

    def serve(self, listener: socket.socket) -> None:
        """Returns once there has been nothing to do for a while."""
        in_background(self._follow_starts)
        in_background(self._follow_deaths)
        listener.settimeout(1)
        numbers = itertools.count()
        while self._tasks or time.monotonic() - self._last_end < IDLE_SECONDS:
            with contextlib.suppress(socket.timeout):
                connection, _ = listener.accept()
                self._last_end = time.monotonic()
                in_background(self._serve_task, connection, next(numbers))

    def _follow_starts(self) -> None:
        while True:
            try:
                number, worker = ray.get(self._log.take.remote())
            except (ray.exceptions.RayError, ConnectionError):  # Ray restarts a lost actor.
                time.sleep(0.5)
            else:
                if task := self._tasks.get(number):
                    task.worker = worker
                    task.tell("started", worker)

    def _follow_deaths(self) -> None:
        """Ray may go on waiting for a task whose node it has itself declared dead."""
        while True:
            time.sleep(2)
            with contextlib.suppress(ray.exceptions.RayError, ConnectionError):
                dead = {node["NodeID"] for node in ray.nodes() if not node["Alive"]}
                for task in list(self._tasks.values()):
                    if task.worker and task.worker.node in dead:
                        task.tell("lost", why="the node was lost")

    def _serve_task(self, connection: socket.socket, number: int) -> None:
        with connection:
            if not (message := connection.recv(1 << 18)):
                return
            order = Order(*os.fsdecode(message).split("\0"))
            task = self._tasks[number] = Task(connection, order)
            try:
                if why := why_infeasible(order):
                    task.tell("infeasible", why=why)
                    return
                reference = self._submit(order, number)
                outcome = reference.future()
                outcome.add_done_callback(task.finish)
                with contextlib.suppress(OSError):
                    connection.recv(1)
                if not outcome.done():
                    ray.cancel(reference)
            except FileNotFoundError:
                pass  # It was cancelled before its request had been read.
            except Exception as error:
                fail(str(error))
            finally:
                self._last_end = time.monotonic()
                del self._tasks[number]

    def _submit(self, order: Order, number: int) -> Any:
        excluded = order.excluded_nodes
        function = self._function.options(
            name="opkiln",
            num_cpus=int(order.cores),
            memory=int(order.memory),
            max_retries=0,  # opkiln tries again, on another node.
            label_selector={"ray.io/node-id": f"!in({excluded})"} if excluded else {},
        )
        request = Path(order.request_file).read_bytes()
        return function.remote(self._log, number, order.identity, order.command, request)


def leave() -> NoReturn:
    """Ray ends a job's tasks with its driver, but only much later if a client just vanishes."""
    signal.alarm(5)
    if ray.is_initialized():
        ray.shutdown()
    os._exit(0)


def leave_on_sigterm() -> None:
    signal.sigwait([signal.SIGTERM])
    leave()


def main() -> None:
    in_background(leave_on_sigterm)
    connect()
    driver = Driver()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        # A socket's address is too short for some folders' paths.
        listener.bind(f"/proc/self/fd/{os.open(sys.argv[1], os.O_PATH)}/socket")
        listener.listen(socket.SOMAXCONN)
        driver.serve(listener)
    leave()


if __name__ == "__main__":
    main()
