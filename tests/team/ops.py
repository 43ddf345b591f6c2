"""A tiny op, which each node has under a path of its own."""

from support.node import wait_until


def write_op(node, answer=42):
    return node.write("answer.cpp", f'extern "C" int answer() {{ return {answer}; }}')


def load(node, answer=42, **options):
    """Loads and calls the op in a new process, and returns what that wrote to stderr."""
    write_op(node, answer)
    code = f"import opkiln; assert opkiln.load_op('answer.cpp').answer() == {answer}"
    return node.python(code, **options).stderr


def prewarm(node, *arguments, **options):
    return node.opkiln("prewarm", write_op(node), *arguments, **options)


def counts(node, *names):
    stats = node.stats()
    return tuple(stats[name] for name in names)


def wait_for_uploads(node):
    wait_until(lambda: counts(node, "queued_uploads") == (0,))
