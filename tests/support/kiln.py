import os

import opkiln
import pytest


class Kiln:
    """A node whose ops each have a function `value`, loaded from this process or from new ones."""

    def __init__(self, node, monkeypatch):
        self.node = node
        self.monkeypatch = monkeypatch

    def op(self, expression, name="op", head="", compiler="auto", more=""):
        self.node.write(f"{name}/op.toml", f'sources = ["op.cpp"]\ncompiler = "{compiler}"\n{more}')
        self.node.write(
            f"{name}/op.cpp", f'{head}\nextern "C" int value() {{ return {expression}; }}\n'
        )
        return self.node.folder / name

    def load(self, op, variables=None, cwd=None, **options):
        with self.monkeypatch.context() as patch:
            for name in set(os.environ) - set(self.node.env):
                patch.delenv(name)
            for name, value in {**self.node.env, **(variables or {})}.items():
                patch.setenv(name, str(value))
            patch.chdir(cwd or self.node.folder)
            return opkiln.load_op(op, **options)

    def value(self, op, variables=None, **options):
        return self.load(op, variables, **options).value()

    def error(self, op, variables=None, **options):
        with pytest.raises(opkiln.Error) as caught:
            self.load(op, variables, **options)
        return str(caught.value)

    def start(self, op, wait_for_input=False, **variables):
        code = f"""
            import opkiln
            if {wait_for_input}:
                print("ready", flush=True)
                input()
            print(opkiln.load_op({str(op)!r}).value())
        """
        return self.node.start_python(code, **variables)

    def crowd(self, op, count, **variables):
        """Processes that all load at the same moment."""
        clients = [self.start(op, wait_for_input=True, **variables) for _ in range(count)]
        for client in clients:
            client.stdout.readline()
        for client in clients:
            client.stdin.write("\n")
            client.stdin.flush()
        return clients

    def compiles(self):
        return self.node.stats()["compiles"]

    def status(self):
        return self.node.report("daemon", "status", status=None)

    def log(self):
        return (self.node.store / "daemon.log").read_text()
