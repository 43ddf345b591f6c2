"""What the trials share: loads of a numbered op, each in a new process on a node."""

import pytest

NUMBERED = 'extern "C" int value() { return N; }'


def load_code(number, compiler="auto"):
    source = ("#include <cstdlib>\n" if compiler == "system" else "") + NUMBERED
    return (
        "import opkiln\n"
        f"op = opkiln.load_op('op.cpp', source={source!r}, defines={{'N': {number}}})\n"
        f"assert op.value() == {number}\n"
    )


def without_progress(errors):
    return "".join(line for line in errors.splitlines(True) if not line.endswith(" s)\n"))


def load_number(node, number, compiler="auto", prelude="", **options):
    """Checks that it gives the right result, and returns its warnings."""
    return without_progress(node.python(prelude + load_code(number, compiler), **options).stderr)


def failure_of(node, number, compiler="auto", prelude="", **options):
    """Checks that it raises one opkiln.Error, and returns the message."""
    errors = node.python(prelude + load_code(number, compiler), status=1, **options).stderr
    before, found, message = errors.partition("opkiln.Error: ")
    assert found and before.count("Traceback") == 1 and "Traceback" not in message, errors
    return message


def long_trial(size):
    return pytest.param(size, marks=[pytest.mark.slow, pytest.mark.timeout(3600)])
