"""Installs packages with native code, and judges those that are installed.

An install resolves with pip or uv, gets each wheel from the index, the store or a build, and checks
them all. Only then does it change the environment, in one step that can be undone.
"""

import re


def normal_name(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()
