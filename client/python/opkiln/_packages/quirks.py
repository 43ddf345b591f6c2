"""All that is known of particular packages. What many have in common is in variables.py."""

from __future__ import annotations

from typing import NamedTuple


class Quirk(NamedTuple):
    variables: tuple[str, ...] = ()  # Each is set to 1, for the native parts to be built.
    build_tools: tuple[str, ...] = ()  # What its setup.py needs, and does not declare.


QUIRKS = {
    "apex": Quirk(variables=("APEX_CPP_EXT", "APEX_CUDA_EXT")),
    "flash-attn": Quirk(build_tools=("psutil",)),
    "mmcv": Quirk(variables=("MMCV_WITH_OPS",), build_tools=("setuptools<81",)),
}
