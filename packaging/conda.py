"""`conda.py SPEC... PREFIX` installs from conda-forge, on machines with no conda or micromamba."""

import asyncio
import sys

import rattler


async def install(specs: list, prefix: str) -> None:
    machine = rattler.VirtualPackage.detect()
    packages = await rattler.solve(["conda-forge"], specs, virtual_packages=machine)
    await rattler.install(packages, prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(install(sys.argv[1:-1], sys.argv[-1]))
