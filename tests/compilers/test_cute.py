"""The key of cute.compile, with functions that run on the host and so give numbers here."""

import sys

import pytest
from support.jit_jobs import SCRIPTS, finish
from support.node import COMMAND
from support.serving import Server

pytestmark = pytest.mark.timeout(600)

HELPERS = """
    ADDEND = 0
    def addend():
        return ADDEND + {}
    def __getattr__(name):
        if name != "computed":
            raise AttributeError(name)
        return ADDEND
"""
SCALED = {
    "plain": 20,
    "with a keyword": 27,
    "another attribute's value": 30,
    "another dtype": 20,
    "a nested attribute": 40,
    "a real tensor of 2": 20,
    "a real tensor of 50": 20,
    "a global": 21,
    "a class attribute": 22,
    "a variable": 23,
    "another module's global": 24,
}
OTHERS = {
    "left by the trace": 2,
    "another attribute": True,
    "a closure of 1": 11,
    "a closure of 2": 12,
    "a partial of 1": 9,
    "a partial of 2": 8,
}
INDIRECT = ["a module's __getattr__", "a module's member by its name", "an import", "a default"]
INDIRECT += ["a method with a computed name", "a logger's level", "a memoized answer"]
INDIRECT += ["a constructor's answer", "an adapter", "a logger's level by a computed name"]
INDIRECT += ["an added builtin"]
INDIRECT += ["a kernel's attribute", "a function's private attribute", "an enum member's attribute"]
INDIRECT += ["a function's attribute by a computed name", "a memoized function's attribute"]


def twice(names):
    return {f"{name} of {step}": 10 + step for name in names for step in (1, 2)}


OTHERS |= {**twice(INDIRECT), "torch and a builtin": 11}
NEVER_CACHED = {"chance": 15, "a file": 11, "a side effect": 11, "a hook": 11}
NEVER_CACHED |= twice(["a module as a value", "a subclass", "a constructor in the trace"])
NEVER_CACHED |= twice(
    ["a wholly computed name", "a variable with a computed name", "all variables"]
)


def calls(node, addend):
    """What each computed, the names of those from the cache, and what opkiln said."""
    node.write("helpers.py", HELPERS.format(addend))
    job = [COMMAND, "run", "--", sys.executable, "-B", SCRIPTS / "cute_calls.py"]
    paths = f"{node.env['PYTHONPATH']}:{node.folder}"
    report = finish(node.start(*job, PYTHONPATH=paths, OPKILN_VERBOSE=1))
    said = report.pop("errors")
    cached = {name for name, (_, is_cached) in report.items() if is_cached}
    return {name: value for name, (value, _) in report.items()}, cached, said


def test_a_kernel_is_reused_only_while_all_that_it_depends_on_is_the_same(tmp_path):
    node = Server(tmp_path)
    values, cached, said = calls(node, 0)
    assert values == SCALED | OTHERS | NEVER_CACHED
    assert cached & SCALED.keys() == {"with a keyword", "a real tensor of 50"}
    for reason in ("io.open", "a random.Random", "a trace that changes something in __main__"):
        assert reason in said
    assert "a use of Picker.pick_offset by a computed name" in said
    assert calls(node, 0)[:2] == (values, SCALED.keys() | OTHERS.keys())
    edited = {name: value + 100 for name, value in SCALED.items()}
    assert calls(node, 100)[0] == edited | OTHERS | NEVER_CACHED
    assert "helpers changed" in node.opkiln("explain", "--jits", status=1).stdout


@pytest.mark.extended
def test_each_of_flash_attns_kernels_is_cached(tmp_path):
    node = Server(tmp_path)
    for hits in (0, 4):
        node.serve("flash_attn")
        assert node.jit_counts() == {"cute": (hits, 4)}


def test_an_unknown_version_is_left_alone(node):
    node.write("cutlass/__init__.py", "")
    node.write("cutlass/cute.py", "def compile(function):\n    return function")
    code = "import cutlass.cute as cute; print(cute.compile(1), cute.compile(2))"
    done = node.opkiln("run", "--", sys.executable, "-c", code)
    assert done.stdout == "1 2\n" and done.stderr.count("does not recognise this version") == 1
