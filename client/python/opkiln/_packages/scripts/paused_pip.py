"""`pip install`, which pauses once it has every wheel and before it changes the environment.

pip has no option for that, and resolving twice would double the time of most installs. The three
names of pip's that are replaced here have not changed since pip 20.3.
"""

from __future__ import annotations

import importlib
import logging
import os
import runpy
import sys
from typing import Any

_SCRIPTS = os.path.dirname(__file__)
_KEPT_TORCH = sys.argv[1]
ask = runpy.run_path(os.path.join(_SCRIPTS, "sitecustomize.py"))["ask"]


def _pause_before_installing(command: Any, get_scheme: Any) -> None:
    install = command.install_given_reqs
    names = install.__code__.co_varnames

    def install_given_reqs(requirements: list[Any], *arguments: Any, **options: Any) -> Any:
        given = dict(zip(names[1:], arguments), **options)

        def scheme(name: str) -> dict[str, str]:
            found = get_scheme(name, given["use_user_site"], None, given["root"], False, prefix)
            keys = ("purelib", "platlib", "scripts", "data", "headers")
            return {key: getattr(found, key) for key in keys}

        prefix = given["prefix"]
        incoming = [
            {
                "name": each.name,
                "wheel": each.local_file_path,
                "scheme": scheme(each.name),
                "url": each.original_link and each.original_link.url_without_fragment,
            }
            for each in requirements
        ]
        wheels = ask(event="ready", incoming=incoming, scheme=scheme("opkiln"))
        for each, wheel in zip(requirements, wheels):
            each.local_file_path = wheel
        return install(
            [each for each in requirements if each.local_file_path], *arguments, **options
        )

    command.install_given_reqs = install_given_reqs


def _report_torch_requirements(provider: Any) -> None:
    get_dependencies = provider.get_dependencies

    def reporting(self: Any, candidate: Any) -> list[Any]:
        dependencies = list(get_dependencies(self, candidate))
        for each in dependencies:
            wanted = each.project_name == "torch" and each.get_candidate_lookup()[1]
            link = wanted and candidate.source_link
            if link and not wanted.specifier.contains(_KEPT_TORCH, prereleases=True):
                ask(
                    event="conflict",
                    name=candidate.project_name,
                    version=str(candidate.version),
                    wanted=str(wanted.specifier),
                    is_wheel=link.is_wheel,
                )
        return dependencies

    provider.get_dependencies = reporting


def _main() -> int:
    def module(name: str) -> Any:
        return importlib.import_module(f"pip._internal.{name}")

    version = importlib.import_module("pip").__version__
    try:
        command = module("commands.install")
        _pause_before_installing(command, module("locations").get_scheme)
        # pip's own cache of wheels does not tell one torch or GPU from another.
        cache = command.WheelCache
        command.WheelCache = lambda _, *others: cache("", *others)
        if _KEPT_TORCH:
            _report_torch_requirements(module("resolution.resolvelib.provider").PipProvider)
    except (ImportError, AttributeError) as error:
        sys.exit(f"opkiln cannot work with pip {version} ({error}). Use pip 22 to 26, or uv.")
    os.environ["PYTHONPATH"] = _SCRIPTS
    # They would report the empty wheels that pip resolves with as built.
    for name in ("wheel_builder", "cli.spinners"):
        logging.getLogger(f"pip._internal.{name}").setLevel(logging.WARNING)
    # Before 25.3, pip would run a lone setup.py itself.
    is_old = tuple(map(int, version.split(".")[:2])) < (25, 3)
    options = ["--no-build-isolation", *["--use-pep517"] * is_old]
    return int(module("cli.main").main(["install", *sys.argv[2:], *options]))


sys.exit(_main())
