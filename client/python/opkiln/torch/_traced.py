"""Calls of ops under torch.compile. Each becomes a custom op, which writes what its signature says.

A call's tensors and numbers are the custom op's arguments. All else is in its _Plan.
"""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Tuple

import torch

from .._handles import Function

_READ, _WRITTEN, _INTEGER, _REAL, _CONSTANT, _LIST = range(6)
_Layout = Tuple[int, Any]


class _Plan(NamedTuple):
    function: Function
    # Of the launch's configuration, then of each argument. The last arguments have the keywords.
    layouts: tuple[_Layout, ...]
    keywords: tuple[str, ...]


_plans: dict[str, _Plan] = {}

# Writing this keeps a call in its place, where it may have an effect beyond its tensors.
with torch.inference_mode(False):
    _order = torch.zeros((), device="cpu")


def _run(plan_name: str, *values: list[Any]) -> Any:
    plan = _plans[plan_name]
    supplies = [iter(each) for each in values]

    def rebuild(layout: _Layout) -> Any:
        kind, detail = layout
        if kind == _LIST:
            return tuple(map(rebuild, detail))
        return detail if kind == _CONSTANT else next(supplies[kind])

    configuration, *arguments = map(rebuild, plan.layouts)
    callee = plan.function if configuration is None else plan.function[configuration]
    count = len(arguments) - len(plan.keywords)
    return callee(*arguments[:count], **dict(zip(plan.keywords, arguments[count:])))


def _result_dtype(plan_name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, _plans[plan_name].function._describe()[3])
    return dtype


def _run_for_number(plan_name: str, *values: list[Any]) -> torch.Tensor:
    return torch.tensor(_run(plan_name, *values), dtype=_result_dtype(plan_name), device="cpu")


def _define(name: str, result: str, run: Callable[..., Any]) -> Any:
    parameters = "str plan, Tensor[] read, Tensor(a!)[] written, SymInt[] integers, float[] reals"
    return torch.library.custom_op(
        f"opkiln::{name}", run, mutates_args=("written",), schema=f"({parameters}) -> {result}"
    )


_call = _define("call", "()", _run)
_call.register_fake(lambda *_: None)
_call_for_number = _define("call_for_number", "Tensor", _run_for_number)
_call_for_number.register_fake(
    lambda plan_name, *_: torch.empty((), dtype=_result_dtype(plan_name), device="cpu")
)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _effects(
    function: Function, gpu: int | None, count: int, keywords: tuple[str, ...]
) -> tuple[tuple[bool, ...], bool, bool]:
    """Whether it writes each argument, whether it may have other effects, and has a result."""
    described = function._describe()
    kind, _, _, result = described
    written: set[int | str] = set()
    for _, _, params, _ in [described] if kind == "host" else function._describe_overloads(gpu):
        for position, (name, _, is_written, *_) in enumerate(params or ()):
            written.update((position, name, f"{name}_") if is_written else ())
    op = function._arguments[0]
    has_state = (kind == "host" and gpu is None) or any(
        op[name]._describe()[0] == "variable" for name in dir(op)
    )
    return tuple(each in written for each in (*range(count), *keywords)), has_state, bool(result)


def _with_options(function: Function, cooperative: bool, cluster: Any) -> Function:
    is_plain = not cooperative and cluster is None
    return function if is_plain else function.options(cooperative=cooperative, cluster=cluster)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def call_with_more_than_tensors_and_numbers(
    kernel: Kernel, configuration: Any, arguments: Any, keywords: Any
) -> Any:
    """Its name tells the user why the graph breaks."""
    function = _with_options(kernel.function, *kernel.options)
    return (function if configuration is None else function[configuration])(*arguments, **keywords)


def _can_trace(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return all([_can_trace(item) for item in value])
    return value is None or isinstance(value, (torch.Tensor, int, float, complex, bytes))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _name_plan(function: Function, options: Any, *parts: Any) -> str:
    name = f"{function.__name__} {len(_plans)}"
    _plans[name] = _Plan(_with_options(function, *options), *parts)
    return name


def _take_apart(value: Any, is_written: bool, values: tuple[list[Any], ...]) -> _Layout:
    if isinstance(value, (list, tuple)):
        return _LIST, tuple([_take_apart(item, is_written, values) for item in value])
    if isinstance(value, torch.Tensor):
        kind, value = _WRITTEN if is_written else _READ, value.detach()
    elif value is None or isinstance(value, (bool, bytes, complex)):
        return _CONSTANT, value
    else:
        kind = _INTEGER if isinstance(value, int) else _REAL
    values[kind].append(value)
    return kind, None


def _gpu_among(values: Any) -> int | None:
    for value in values:
        if isinstance(value, (list, tuple)):
            index = _gpu_among(value)
        else:
            is_on_gpu = isinstance(value, torch.Tensor) and value.is_cuda
            index = value.device.index if is_on_gpu else None
        if index is not None:
            return index
    return None


class Kernel:
    """Stands for a function while it is traced, when nothing native can be made."""

    def __init__(self, function: Function, cooperative: bool = False, cluster: Any = None) -> None:
        self.function = function
        self.options = (cooperative, cluster)

    def __getitem__(self, configuration: tuple[Any, ...]) -> Callable[..., Any]:
        return lambda *arguments, **keywords: self.call(configuration, arguments, keywords)

    def call(self, configuration: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        given, names = (*arguments, *keywords.values()), tuple(keywords)
        if not (torch.compiler.is_dynamo_compiling() and _can_trace((configuration, given))):
            return call_with_more_than_tensors_and_numbers(self, configuration, arguments, keywords)
        writes, has_state, has_result = _effects(
            self.function, _gpu_among(given), len(arguments), names
        )
        values: tuple[list[Any], ...] = ([], [], [], [])
        layouts = [_take_apart(configuration, False, values)]
        layouts += [_take_apart(*pair, values) for pair in zip(given, writes)]
        plan_name = _name_plan(self.function, self.options, tuple(layouts), names)
        if has_state or not values[_WRITTEN]:
            values[_WRITTEN].append(_order)
        if has_result:
            return _call_for_number(plan_name, *values).item()
        return _call(plan_name, *values)
