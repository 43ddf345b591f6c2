from pathlib import Path

import opkiln
from support.driver import environment

OPS = Path(__file__).parent / "ops"


def test_c_and_cpp_interfaces(shared_node):
    program = Path(opkiln.__file__).parent / "tests" / "library_checks"
    shared_node.run(program, cwd=OPS, **environment())
