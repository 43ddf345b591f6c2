"""Answers one process's driver calls. libcuda.cpp starts it, with a socket as standard input."""

import contextlib
import json
import os
import signal
import socket
import sys

from api import Api
from builder import Builder
from caller import Caller
from errors import DriverError, Result, require
from executor import Executor
from gpus import visible_gpus
from memory import Memory

_WORK_BEFORE_INIT = ("cuInit", "cuDriverGetVersion", "cuGetErrorName", "cuGetErrorString")


def _listed(variable, separator):
    return [entry for entry in os.environ.get(variable, "").split(separator) if entry]


def _arguments(method, words):
    """The upper half of a register that holds 32 bits is undefined."""
    names = method.__code__.co_varnames[1 : method.__code__.co_argcount]
    narrow = method.__annotations__
    return [word & 0xFFFFFFFF if name in narrow else word for name, word in zip(names, words)]


class Simulator:
    def __init__(self, folder, compiler, origin):
        self._caller = Caller(socket.socket(fileno=0))
        gpus = visible_gpus(
            os.environ.get("TEST_DRIVER_GPUS", "9.0,8.6"), os.environ.get("CUDA_VISIBLE_DEVICES")
        )
        memory = Memory(len(gpus))
        self._builder = Builder(f"{folder}/kernels", compiler, _listed("TEST_DRIVER_SOURCES", ":"))
        executor = Executor(f"{folder}/executor", memory, self._caller.connection)
        version = int(os.environ.get("TEST_DRIVER_VERSION", "13000"))
        forked = origin == "forked"
        self._api = Api(self._caller, version, gpus, memory, self._builder, executor, forked)
        self._failures = dict(entry.split("=") for entry in _listed("TEST_DRIVER_FAIL", ","))
        self._log = os.environ.get("TEST_DRIVER_LOG")

    def serve(self):
        for name, thread, words in self._caller.calls():
            if name == "testDriverControl":
                action, *arguments = json.loads(self._caller.read_text(words[0]))
                getattr(self, action)(*arguments)
                self._caller.finish(0)
            else:
                self._caller.finish(self._answer(name, thread, words))

    def add_source(self, *source):
        self._builder.add_source(*source)

    def set_failures(self, failures):
        self._failures = failures

    def set_log(self, path):
        self._log = path

    def _answer(self, name, thread, words):
        self._api.thread = thread
        context, method = self._api.current_context(), getattr(self._api, name)
        entry = {"name": name, "pid": os.getppid(), "thread": thread}
        entry.update(context=context and context.gpu.index, green=bool(context and context.green))
        result = 0
        try:
            if name in self._failures:
                raise DriverError(Result[self._failures[name]], "injected")
            ready = self._api.initialised or name in _WORK_BEFORE_INIT
            require(ready, Result.NOT_INITIALIZED, "cuInit has not been called")
            entry.update(method(*_arguments(method, words)) or {})
        except DriverError as error:
            result = error.result
            self._api.reasons[result] = str(error)
            entry["error"] = result.name
        if self._log:
            with open(self._log, "a") as log:
                log.write(json.dumps(entry) + "\n")
        return result


# An interrupt is the caller's to handle.
signal.signal(signal.SIGINT, signal.SIG_IGN)
with contextlib.suppress(ConnectionError):
    Simulator(*sys.argv[1:]).serve()
