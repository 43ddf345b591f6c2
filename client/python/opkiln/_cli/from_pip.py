"""The script that a hooked `pip install` becomes. Its environment need not have opkiln."""

import os
import runpy
import sys

# The hooks find the package. Its dependencies are beside it, and must not seem installed here.
main = runpy.run_module("opkiln.__main__")["main"]
sys.path[0] = os.path.abspath(os.path.join(__file__, "../../.."))
sys.argv[1:1] = ["run", "--from-pip"]
main()
