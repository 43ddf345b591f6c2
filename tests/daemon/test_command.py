import re

import opkiln
import pytest


def commands_in(node, *words):
    listed = node.opkiln(*words, "--help").stdout.lower().partition("subcommands:")[2]
    return re.findall(r"^  (\w+)  ", listed, re.MULTILINE)


def test_every_command_has_help_with_an_example(node):
    commands = [[], *([name] for name in commands_in(node))]
    commands += [["daemon", name] for name in commands_in(node, "daemon")]
    assert len(commands) >= 12
    for words in commands:
        assert (
            f"opkiln {' '.join(words)}"
            in node.opkiln(*words, "--help").stdout.partition("Examples:")[2]
        )


def test_doctor_finds_a_mistyped_variable(node):
    report = node.report("doctor", status=1, OPKILN_MAXSIZE="1G", OPKILN_COMPILE_TIMEOUT=9)
    assert report["problems"] == ["OPKILN_MAXSIZE is not a setting. Did you mean OPKILN_MAX_SIZE?"]


def test_version(node):
    assert node.opkiln("--version").stdout == f"opkiln {opkiln.__version__}\n"


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        (["prewram"], "Did you mean 'prewarm'?"),
        (["help"], "Did you mean '--help'?"),
        (["version"], "Did you mean '--version'?"),
        (["daemon", "staus"], "Did you mean 'status'?"),
        (["stats", "--jsno"], "Did you mean '--json'?"),
        (["explain"], "OP is required"),
        (["prewarm", "--cpu", "pentium"], "'pentium' is not a CPU target"),
        ([], "--help"),
    ],
)
def test_wrong_usage_exits_with_2(node, words, hint):
    assert hint in node.opkiln(*words, status=2).stderr
