"""Proves that a module's forward is an RMSNorm, by running it on terms that record their formula.

A term shows neither its values nor its shape, so the forward cannot branch on them. It does show
its dtype, and the proof is made for each pair of dtypes.
"""

import copy
import functools
import itertools
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Tuple

import torch
from torch import Tensor

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class RmsForm(NamedTuple):
    eps: float
    weight_offset: float
    # The result's dtype, by the input's and the weight's. A third item, float32, stands for an
    # autocast that takes powers in that dtype.
    dtypes: Dict[Tuple[torch.dtype, ...], torch.dtype]


def _formula(value: Any) -> Any:
    return value.formula if isinstance(value, _Term) else float(value)


def _commuting(name: str, *operands: Any) -> Tuple[Any, ...]:
    """Products and sums are the same formula in any order and grouping."""
    flat: List[Any] = []
    for operand in operands:
        flat += operand[1:] if isinstance(operand, tuple) and operand[0] == name else [operand]
    return (name, *sorted(flat, key=repr))


class _Term:
    """`case` is a key of RmsForm.dtypes. The term may be rounded to those, or to float32."""

    def __init__(self, formula: Any, dtype: torch.dtype, case: Tuple[torch.dtype, ...]) -> None:
        self.formula, self.dtype, self._case = formula, dtype, case

    def _made(self, formula: Any, other: Any = None) -> "_Term":
        dtype = (
            torch.promote_types(self.dtype, other.dtype) if isinstance(other, _Term) else self.dtype
        )
        return _Term(formula, dtype, self._case)

    def __mul__(self, other: Any) -> "_Term":
        return self._made(_commuting("*", self.formula, _formula(other)), other)

    def __add__(self, other: Any) -> "_Term":
        return self._made(_commuting("+", self.formula, _formula(other)), other)

    __rmul__, __radd__ = __mul__, __add__

    def pow(self, exponent: float) -> "_Term":
        dtype = functools.reduce(torch.promote_types, self._case[2:], self.dtype)
        return _Term(("pow", self.formula, _formula(exponent)), dtype, self._case)

    __pow__ = pow

    def rsqrt(self) -> "_Term":
        return self.pow(-0.5)

    def mean(self, dim: int, keepdim: bool = False) -> "_Term":
        return self._made(("mean", self.formula, dim, keepdim))

    def to(self, dtype: torch.dtype) -> "_Term":
        is_allowed = dtype in (*self._case, torch.float32)
        return _Term(self.formula if is_allowed else "rounded", dtype, self._case)

    def float(self) -> "_Term":
        return self.to(torch.float32)

    def type_as(self, other: "_Term") -> "_Term":
        return self.to(other.dtype)

    def __bool__(self) -> bool:
        raise TypeError("a term has no value")

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _: Any, args: Any, kwargs: Any = None
    ) -> Any:
        return getattr(args[0], function.__name__)(*args[1:], **kwargs or {})


def _numbers_in(formula: Any) -> Any:
    if isinstance(formula, float):
        yield formula
    for part in formula if isinstance(formula, tuple) else ():
        yield from _numbers_in(part)


def _constants_of(formula: Any) -> Optional[Tuple[float, float]]:
    """The eps and the offset that make an RMSNorm this formula, if any do."""
    numbers = {0.0, *_numbers_in(formula)}
    mean_square = ("mean", ("pow", "x", 2.0), -1, True)
    for eps, offset in itertools.product(numbers, repeat=2):
        weight = _commuting("+", "weight", offset) if offset else "weight"
        if formula == _commuting(
            "*", "x", weight, ("pow", _commuting("+", mean_square, eps), -0.5)
        ):
            return eps, offset
    return None


def whole_shape(weight: Tensor) -> Tuple[int, ...]:
    """ZeRO-3 leaves a parameter empty between its uses."""
    return tuple(getattr(weight, "ds_shape", weight.shape))


def prove_rms_norm(module: torch.nn.Module) -> Optional[RmsForm]:
    weight = module._parameters.get("weight")
    has_only_weight = len(module._parameters) == 1 and not module._buffers and not module._modules
    if not isinstance(weight, Tensor) or len(whole_shape(weight)) != 1 or not has_only_weight:
        return None
    stand_in: Any = copy.copy(module)
    formulas, dtypes = set(), {}
    for of_input, of_weight, autocast, stand_in.training in itertools.product(
        _DTYPES, _DTYPES, ((), (torch.float32,)), (False, True)
    ):
        case = of_input, of_weight, *autocast
        vars(stand_in)["_parameters"] = {"weight": _Term("weight", of_weight, case)}
        try:
            result = stand_in.forward(_Term("x", of_input, case))
            formulas.add(result.formula)
        except Exception:
            return None
        dtypes[case] = result.dtype
    constants = _constants_of(formulas.pop()) if len(formulas) == 1 else None
    return None if constants is None else RmsForm(*constants, dtypes)
