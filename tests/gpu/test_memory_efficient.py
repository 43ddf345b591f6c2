"""A memory-efficient norm on a GPU that is behind the host."""

import weakref

import opkiln.torch
import pytest
import torch
from opkiln.torch._norms import from_output

pytestmark = pytest.mark.unsanitized


@pytest.fixture(params=["LayerNorm", "RMSNorm"])
def make(request):
    def make(home=opkiln.torch, **options):
        torch.manual_seed(0)
        norm = getattr(home, request.param)(264, eps=1e-5, device="cuda", **options)
        torch.nn.init.uniform_(norm.weight, 0.5, 1.5)
        return norm

    return make


class SlowGpu:
    """The host sees an answer only once it has waited, or the test has let the GPU catch up."""

    def __init__(self, monkeypatch):
        self._answers, _ = from_output._pinned_answers()
        self._seen, self.waits = [0] * len(self._answers), 0
        monkeypatch.setattr(from_output, "_pinned_answers", lambda: (self._answers, self._seen))
        for kind in (torch.cuda.Stream, torch.cuda.Event):
            monkeypatch.setattr(kind, "synchronize", lambda _: self._wait())

    def _wait(self):
        self.waits += 1
        self.catch_up()

    def catch_up(self):
        torch.cuda.synchronize()
        self._seen[:] = self._answers.tolist()


@pytest.fixture
def gpu(monkeypatch):
    return SlowGpu(monkeypatch)


def new_input():
    return torch.randn(5, 264, device="cuda", requires_grad=True) + 1


@pytest.mark.parametrize("has_zero", [False, True])
def test_gradients_do_not_depend_on_when_the_answer_comes(make, gpu, has_zero):
    ours, theirs = make(memory_efficient=True), make(torch.nn).double()
    x, dy = new_input(), torch.randn(5, 264, device="cuda")
    for norm in (ours, theirs) if has_zero else ():
        norm.weight.data[-1] = 0
    expected = torch.autograd.grad(theirs(x.double()), (x, *theirs.parameters()), dy.double())
    y, inputs = ours(x), (x, *ours.parameters())
    early = torch.autograd.grad(y, inputs, dy, retain_graph=True)
    gpu.catch_up()
    torch.testing.assert_close(early, torch.autograd.grad(y, inputs, dy), rtol=0, atol=0)
    torch.testing.assert_close(early, expected, check_dtype=False, rtol=1e-4, atol=1e-4)
    assert gpu.waits == 0


def test_an_input_is_freed_by_the_first_norm_after_its_answer(make, gpu):
    norm, x = make(memory_efficient=True), new_input()
    storage = weakref.ref(x.untyped_storage())
    y = norm(norm(x))
    del x
    assert storage() is not None
    gpu.catch_up()
    y = norm(y)
    assert storage() is None and gpu.waits == 0


def test_inputs_do_not_fill_a_gpu_that_is_far_behind(make, gpu, monkeypatch):
    norm, x = make(memory_efficient=True), new_input()
    monkeypatch.setattr(from_output, "_NEGLIGIBLE_BYTES", 0)
    storage = weakref.ref(x.untyped_storage())
    x = norm(norm(x))
    assert storage() is not None
    monkeypatch.setattr(from_output, "_free_bytes", lambda _: 10 * x.nbytes)
    x = norm(x)
    assert storage() is None and gpu.waits == 1


def test_an_input_may_be_changed_before_its_answer(make, gpu):
    norm, x, dy = make(memory_efficient=True), new_input(), torch.randn(5, 264, device="cuda")
    expected = torch.autograd.grad(norm(x), norm.weight, dy)
    y = norm(x)
    x += 1
    torch.testing.assert_close(torch.autograd.grad(y, norm.weight, dy), expected, rtol=0, atol=0)


def test_torch_runs_no_kernel_for_it(make):
    norm, x, dy = make(memory_efficient=True), new_input(), torch.randn(5, 264, device="cuda")
    norm(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.autograd.grad(norm(x), (x, *norm.parameters()), dy)
    operators = {event.name for event in profile.events() if event.name.startswith("aten::")}
    assert operators <= {"aten::empty", "aten::empty_strided", "aten::detach"}


def test_under_autocast_the_narrower_tensor_is_kept():
    norm = opkiln.torch.LayerNorm(264, device="cuda", memory_efficient=True)
    with torch.autocast("cuda", torch.bfloat16):
        y = norm(new_input().bfloat16())
    assert (y.dtype, y.grad_fn.saved_tensors[0].dtype) == (torch.float32, torch.bfloat16)
