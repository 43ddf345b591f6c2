"""A script for machines without conda or micromamba: puts SPEC... from conda-forge in PREFIX."""

from __future__ import annotations

import asyncio
import os
import sys

import rattler


async def install(specs: list[str], prefix: str) -> None:
    machine = rattler.VirtualPackage.detect()
    packages = await rattler.solve(["conda-forge"], specs, virtual_packages=machine)
    await rattler.install(packages, prefix, show_progress=sys.stderr.isatty())


if __name__ == "__main__":
    asyncio.run(install(sys.argv[1:-1], sys.argv[-1]))
    # One of rattler's threads may still call into Python, which crashes if that is shutting down.
    os._exit(0)
