"""A reader of the team store gets compiled and generated code, and not the user's text or data."""

import pickle
import struct

import pytest
import torch
from opkiln._jit.inductor.graphs import describe
from opkiln._jit.inductor.redaction import redact
from support.jit_jobs import run, start, together
from team.frames import unpacked
from torch._higher_order_ops import triton_kernel_wrap
from torch._inductor.cudagraph_utils import CudagraphCachedInfo, PlaceholderInfo

TOKENS = dict.fromkeys(["HF_TOKEN", "TORCH_TOKEN", "TRITON_TOKEN"], "SECRET-environment")


def contents(folder):
    files = [path.read_bytes() for path in folder.rglob("*") if path.is_file()]
    return b"".join(unpacked(it) if it.startswith(b"\x28\xb5\x2f\xfd") else it for it in files)


def found_in(data, *numbers):
    marks = [b"SECRET", *(struct.pack("f", it) for it in numbers), *(b"%d" % it for it in numbers)]
    places = [data.find(mark) for mark in marks]
    return [data[max(at - 80, 0) : at + 40] for at in places if at >= 0]


def test_graphs_lose_their_source_and_those_with_constants_stay_local(publisher, shared, tmp_path):
    node = publisher(**shared, **TOKENS, TORCH_TRACE=tmp_path / "trace")
    run(node, "secrets_model.py")
    node.stop()
    inductors_own = contents(node.folder / "tmp")
    assert b"SECRET-comment" in inductors_own and b"SECRET-environment" in inductors_own
    assert b"81234.5" in inductors_own and struct.pack("f", 91234.5) in inductors_own
    published = contents(tmp_path / "shared")
    assert all(kind in published for kind in (b"inductor graph", b"inductor autograd", b"\x7fELF"))
    assert not found_in(published, 81234.5, 91234.5)
    assert b"x @ weight" not in published


def test_kernels_that_hold_text_or_data_stay_local(publisher, shared, tmp_path):
    node = publisher(**shared, **TOKENS)
    run(node, "secrets_kernels.py")
    node.stop()
    assert len(node.report("ls")) == 4
    assert b"SECRET_ir" in contents(node.store / "files")
    published = contents(tmp_path / "shared")
    assert b"public.cubin" in published and b"with_variable.cubin" in published
    assert not found_in(published, 81234.5)
    assert b"with_constant" not in published and b"tl.store" not in published


@pytest.mark.parametrize("kind", ["triton", "inductor"])
def test_tuning_publishes_neither_source_nor_arguments(publisher, shared, tmp_path, kind):
    node = publisher(**shared, **TOKENS)
    together([start(node, "tuning.py", "H100", 32, f"--{kind}")])
    node.stop()
    published = contents(tmp_path / "shared")
    assert f"{kind} tuning".encode() in published and b"timings.json" in published
    assert not found_in(published, 81234) and b"tl.store" not in published


@pytest.mark.parametrize("call", ["mutation", "functional"])
def test_a_graph_that_calls_a_users_triton_kernel_is_known_to_hold_its_source(call):
    graph = torch.fx.Graph()
    graph.output(graph.call_function(getattr(triton_kernel_wrap, f"triton_kernel_wrapper_{call}")))
    assert describe(torch.fx.GraphModule({}, graph)).has_user_kernels


def test_the_stack_traces_of_cuda_graphs_are_taken_out():
    trace = '  File "model.py", line 3, in forward\n    return x  # SECRET\n'
    placeholder = PlaceholderInfo("x", trace, [PlaceholderInfo("y", trace, [], None)], trace)
    redacted = redact(pickle.dumps(CudagraphCachedInfo((placeholder,), [trace, None], (), [])))
    assert b"SECRET" not in redacted and pickle.loads(redacted).stack_traces == [None, None]


def test_a_record_with_a_trace_or_tensor_in_an_unknown_place_is_not_published():
    assert redact(pickle.dumps({"new": 'File "model.py", line 3'})) is None
    assert redact(pickle.dumps({"new": [torch.ones(1)]})) is None
