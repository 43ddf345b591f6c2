"""Calls of ops under torch.compile. Each becomes a custom op, which writes what its signature says.

A call's tensors and numbers are the custom op's arguments. All else is in its _TracedCall.
"""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Tuple

import torch
from torch._higher_order_ops import effects

from opkiln._tracing import traced_names

_READ, _WRITTEN, _INTEGER, _REAL, _CONSTANT, _LIST = range(6)
_Layout = Tuple[int, Any]


class _TracedCall(NamedTuple):
    function: Any
    # Of the launch's configuration, then of each argument. The last arguments have the keywords.
    layouts: tuple[_Layout, ...]
    keywords: tuple[str, ...]


_plans: dict[str, _TracedCall] = {}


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


# A call that may have effects beyond its tensors writes a ticket that the first of these hands out
# and the second takes back. Those keep their order, so the call is neither moved nor dropped.
@torch.library.custom_op("opkiln::take_ticket", mutates_args=(), schema="(Device device) -> Tensor")
def _take_ticket(device: torch.device) -> torch.Tensor:
    return torch.empty(1, device=device)


@torch.library.custom_op("opkiln::return_ticket", mutates_args=(), schema="(Tensor ticket) -> ()")
def _return_ticket(ticket: torch.Tensor) -> None:
    pass


_take_ticket.register_fake(lambda device: torch.empty(1, device=device))
_return_ticket.register_fake(lambda ticket: None)
for _ordered in (torch.ops.opkiln.take_ticket, torch.ops.opkiln.return_ticket):
    effects._register_effectful_op(_ordered.default, effects._EffectType.ORDERED)


def _function(op_name: str, name: str, cooperative: bool, cluster: Any) -> Any:
    function = traced_names[op_name]()[name]
    is_plain = not cooperative and cluster is None
    return function if is_plain else function.options(cooperative=cooperative, cluster=cluster)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _effects(
    constants: Any, gpu: int | None, count: int, keywords: tuple[str, ...]
) -> tuple[tuple[bool, ...], bool, bool]:
    """Whether it writes each argument, whether it may have other effects, and has a result."""
    function = _function(*constants)
    described = function._describe()
    kind, _, _, result = described
    written: set[int | str] = set()
    for _, _, params, _ in [described] if kind == "host" else function._describe_overloads(gpu):
        for position, (name, _, is_written, *_) in enumerate(params or ()):
            written.update((position, name, f"{name}_") if is_written else ())
    has_state = (kind == "host" and gpu is None) or _has_variables(function._arguments[0])
    return tuple(each in written for each in (*range(count), *keywords)), has_state, bool(result)


def _has_variables(op: Any) -> bool:
    try:
        op["opkiln::unnamed_variables"]
    except KeyError:
        return any(op[name]._describe()[0] == "variable" for name in dir(op))
    return True


@torch.compiler.disable  # type: ignore[untyped-decorator]
def call_with_more_than_tensors_and_numbers(
    constants: Any, configuration: Any, arguments: Any, keywords: Any
) -> Any:
    """Its name tells the user why the graph breaks."""
    function = _function(*constants)
    return (function if configuration is None else function[configuration])(*arguments, **keywords)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def use_a_device_variable(constants: Any, method: str, arguments: Any, keywords: Any) -> Any:
    return getattr(_function(*constants), method)(*arguments, **keywords)


def _can_trace(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return all([_can_trace(item) for item in value])
    return value is None or isinstance(value, (torch.Tensor, int, float, complex, bytes))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _name_plan(constants: Any, *parts: Any) -> str:
    name = f"{constants[1]} {len(_plans)}"
    _plans[name] = _TracedCall(_function(*constants), *parts)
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
            is_on_gpu = isinstance(value, torch.Tensor) and value.device.type == "cuda"
            index = value.device.index if is_on_gpu else None
        if index is not None:
            return index
    return None


class StandIn:
    """Stands for a function while it is traced, when nothing native can be made."""

    def __init__(
        self, op_name: str, name: str, cooperative: bool = False, cluster: Any = None
    ) -> None:
        self.constants = (op_name, name, cooperative, cluster)

    def options(self, *, cooperative: bool = False, cluster: Any = None) -> StandIn:
        return StandIn(*self.constants[:2], cooperative, cluster)

    def get(self, **keywords: Any) -> Any:
        return use_a_device_variable(self.constants, "get", (), keywords)

    def set(self, *arguments: Any, **keywords: Any) -> None:
        use_a_device_variable(self.constants, "set", arguments, keywords)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self.call(None, arguments, keywords)

    def __getitem__(self, configuration: tuple[Any, ...]) -> Callable[..., Any]:
        return lambda *arguments, **keywords: self.call(configuration, arguments, keywords)

    def call(self, configuration: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        given, names = (*arguments, *keywords.values()), tuple(keywords)
        if not (torch.compiler.is_dynamo_compiling() and _can_trace((configuration, given))):
            return call_with_more_than_tensors_and_numbers(
                self.constants, configuration, arguments, keywords
            )
        gpu = _gpu_among(given)
        writes, has_state, has_result = _effects(self.constants, gpu, len(arguments), names)
        values: tuple[list[Any], ...] = ([], [], [], [])
        layouts = [_take_apart(configuration, False, values)]
        layouts += [_take_apart(*pair, values) for pair in zip(given, writes)]
        plan_name = _name_plan(self.constants, tuple(layouts), names)
        is_ordered = has_state or not values[_WRITTEN]
        if is_ordered:
            values[_WRITTEN].append(
                _take_ticket(torch.device("cpu" if gpu is None else f"cuda:{gpu}"))
            )
        result = (_call_for_number if has_result else _call)(plan_name, *values)
        if is_ordered:
            _return_ticket(values[_WRITTEN][-1])
        return result.item() if has_result else None
