"""opkiln.torch's optimizers among several ranks, under real trainers, and on torch's own inputs."""

import pytest
from support.frameworks import trainers_path

LOOPBACK = dict(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS=1)


def run_ranks(user, ranks, folder, cases):
    done = user.succeeds("sharded_optimizers.py", ranks, folder, *cases.split(), **LOOPBACK)
    assert done.split() == cases.split()


def test_shards_train_as_whole_tensors_do_and_resume_on_more_ranks(user, tmp_path):
    run_ranks(user, 2, tmp_path, "fsdp tensor_parallel odd_gradients overflow refusals save")
    run_ranks(user, 4, tmp_path, "hsdp sixteen_bits resume")


def test_clipping_takes_the_whole_norm_or_refuses_where_ranks_hold_different_tensors(
    user, tmp_path
):
    cases = ["zero", "fsdp1", "pipeline", "unknown", "compiled", "replicas"]
    cases += ["partly_sharded", "rounding"]
    assert user.succeeds("divided_optimizers.py", tmp_path, *cases, **LOOPBACK).split() == cases


@pytest.mark.slow
def test_two_kinds_of_sharding_compiled_steps_and_a_resume_on_fewer_ranks(user, tmp_path):
    run_ranks(user, 4, tmp_path, "fsdp_over_tensor_parallel save")
    run_ranks(user, 3, tmp_path, "resume compiled")


@pytest.mark.parametrize(
    "trainers", ["lightning", pytest.param("accelerate trainer", marks=pytest.mark.slow)]
)
def test_a_pretrained_model_trains_and_resumes_as_with_torch(user, tmp_path, trainers):
    done = user.succeeds("trainers.py", tmp_path, *trainers.split(), PYTHONPATH=trainers_path())
    assert done.split() == trainers.split()


def test_torchs_own_sample_and_error_inputs(user):
    samples, errors = map(int, user.succeeds("torch_optimizer_inputs.py").split())
    assert samples > 200 and errors > 30
