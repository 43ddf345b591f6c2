"""Checked calls with torch tensors. test_old_python.py runs this file too, with no conftest.py."""

import sys
import threading
from pathlib import Path

import numpy as np
import opkiln
import pytest
import torch


@pytest.fixture(scope="module")
def op():
    return opkiln.load_op(Path(__file__).parent / "ops" / "probe.cpp")


class Tagged(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    @staticmethod
    def __new__(cls):
        if not hasattr(torch.Tensor, "_make_wrapper_subclass"):
            return torch.Tensor._make_subclass(cls, torch.ones(4, device="meta"))
        return torch.Tensor._make_wrapper_subclass(cls, (4,))

    @classmethod
    def __torch_dispatch__(cls, *arguments, **keywords):
        raise NotImplementedError


def fake():
    fakes = pytest.importorskip("torch._subclasses.fake_tensor")
    # Making one the usual way imports the compiler, which takes seconds.
    return torch.Tensor._make_subclass(fakes.FakeTensor, torch.ones(4, device="meta"))


def freed(offset):
    whole = torch.ones(8)
    view = whole[offset:]
    (whole.untyped_storage if hasattr(whole, "untyped_storage") else whole.storage)().resize_(0)
    return view


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x,
        torch.nn.Parameter,
        lambda x: x.requires_grad_(),
        lambda x: x.as_subclass(Tagged),
    ],
)
def test_writes_in_place(op, make):
    x = make(torch.ones(4))
    op.scale(x, 3, torch.tensor(5.0))
    assert x.tolist() == [5, 5, 5, 1]


@pytest.mark.parametrize(
    ("dtype", "code", "bits"),
    [("bool", 6, 8), ("uint8", 1, 8), ("int64", 0, 64), ("bfloat16", 4, 16), ("complex64", 5, 64)],
)
def test_descriptor(op, dtype, code, bits):
    x = torch.zeros(4, 6, dtype=getattr(torch, dtype))[1:, ::2].t()
    out = np.zeros(8, np.int64)
    op.describe(x, out)
    assert out.tolist() == [x.data_ptr(), code, bits, 2, 3, 2, 3, 6]


def test_sixteen_bit_pointers(op):
    assert op.half_bits(torch.ones(1).half()) == 0x3C00
    assert op.bfloat16_bits(torch.ones(1).bfloat16()) == 0x3F80
    with pytest.raises(TypeError, match=r"'x' must have dtype float16 .*not bfloat16"):
        op.half_bits(torch.ones(1).bfloat16())


def test_only_writes_bump_versions(op):
    read, base, scalar = torch.ones(2), torch.ones(4), torch.tensor(1.0)
    before = [x._version for x in (read, base, scalar)]
    assert op.count([read, torch.ones(0), np.ones(3)], [base[1:], scalar]) == 2005
    assert [x._version > was for x, was in zip((read, base, scalar), before)] == [False, True, True]


def test_a_refused_call_bumps_no_version(op):
    x = torch.ones(4)
    before = x._version
    with pytest.raises(TypeError):
        op.scale(x, "4")
    with pytest.raises(ValueError, match="wrong"):
        op.refuse(2, x)
    assert x._version == before


def test_an_op_that_fails_while_running_may_have_written(op):
    x = torch.ones(4)
    before = x._version
    with pytest.raises(opkiln.Error):
        op.refuse(3, x)
    assert x._version > before


def test_autograd_notices_a_write(op):
    x = torch.ones(4, requires_grad=True)
    loss = (x * x).sum()
    op.scale(x, 4)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_tensors(op):
    with torch.inference_mode():
        x = torch.ones(2)
        op.scale(x, 2)
    op.scale(x, 1)
    assert x.tolist() == [4, 2]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.ones(4, device="meta"), "is on device meta"),
        (fake, "is a FakeTensor"),
        (Wrapper, "is a Wrapper"),
        (lambda: torch.ones(4).to_sparse(), "has layout torch.sparse_coo"),
        (lambda: torch.ones(4, dtype=torch.complex64).conj(), "is a lazily conjugated"),
        (lambda: torch.ones(4, dtype=torch.complex64).conj().imag, "is a lazily conjugated"),
        (lambda: freed(0), "has elements but no storage"),
        (lambda: freed(4), "has elements but no storage"),
    ],
    ids=["meta", "fake", "wrapper", "sparse", "conjugate", "negated", "freed", "freed view"],
)
def test_tensors_without_their_values_in_memory_are_refused(op, make, message):
    with pytest.raises(ValueError, match=rf"'read'\[1\] {message}"):
        op.count([torch.ones(1), make()])


def test_calls_keep_no_references(op):
    arguments = [torch.ones(4), np.ones(4), torch.ones(4, device="meta"), 10**30]
    before = [sys.getrefcount(each) for each in arguments]
    for _ in range(3):
        op.count(arguments[:2], written=arguments[:2])
        with pytest.raises(ValueError, match="meta"):
            op.count(arguments)
    assert [sys.getrefcount(each) for each in arguments] == before


def test_follows_torchs_thread_count(op):
    before = torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            seen = [op.meet()]
            thread = threading.Thread(target=lambda seen=seen: seen.append(op.meet()))
            thread.start()
            thread.join()
            assert seen == [2**count - 1] * 2
    finally:
        torch.set_num_threads(before)
