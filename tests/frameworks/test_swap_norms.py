"""swap_norms on the real models of transformers."""

import copy
import pickle

import opkiln.torch
import pytest
import torch
import transformers
from support.frameworks import deepspeed_environment
from transformers.models.llama.modeling_llama import LlamaRMSNorm

pytestmark = pytest.mark.filterwarnings("error:swap_norms")

SMALL = dict(vocab_size=50, hidden_size=32, intermediate_size=48, num_hidden_layers=2, head_dim=8)
SMALL |= dict(num_attention_heads=4, num_key_value_heads=2, pad_token_id=0)
CONFIGS = {
    **dict.fromkeys(
        ["llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"], SMALL
    ),
    "t5": dict(vocab_size=50, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4),
    "gpt2": dict(vocab_size=50, n_embd=32, n_layer=2, n_head=4),
}
OURS = opkiln.torch.LayerNorm, opkiln.torch.RMSNorm


def norms_of(model):
    return [module for module in model.modules() if type(module).__name__.endswith("Norm")]


def make_model(kind, place):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind])
    model = transformers.AutoModel.from_config(config).to(place).eval()
    for norm in norms_of(model):
        torch.nn.init.uniform_(norm.weight, 0.5, 1.5)
    return model


def trained(model, place):
    tokens = torch.arange(14, device=place).view(2, 7)
    more = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    y = model(tokens, **more).last_hidden_state
    return y, torch.autograd.grad(y.sin().sum(), list(model.parameters()))


@pytest.mark.parametrize("kind", CONFIGS)
def test_outputs_gradients_and_state_stay(kind, place):
    model = make_model(kind, place)
    judge, parameters = copy.deepcopy(model).double(), dict(model.named_parameters())
    classes = [type(norm) for norm in norms_of(model)]
    assert opkiln.torch.swap_norms(model) is model and len(classes) >= 5
    assert all(
        isinstance(it, OURS) and isinstance(it, old) for it, old in zip(norms_of(model), classes)
    )
    assert all(parameters[name] is it for name, it in model.named_parameters())
    assert list(model.state_dict()) == list(judge.state_dict())
    expected = trained(judge, place)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(
            trained(each, place), expected, check_dtype=False, rtol=1e-3, atol=1e-3
        )


@pytest.mark.parametrize("kind", ["llama", "gemma", "t5"])
def test_each_mix_of_dtypes_gives_the_same_dtype(kind, place):
    dtypes = torch.float16, torch.bfloat16, torch.float32
    for of_weight in dtypes:
        theirs = norms_of(make_model(kind, place))[0].to(of_weight)
        ours = opkiln.torch.swap_norms(copy.deepcopy(theirs))
        for x in (torch.randn(3, 32, device=place).to(dtype) for dtype in dtypes):
            torch.testing.assert_close(ours(x), theirs(x), rtol=2**-6, atol=1e-3)


def test_a_swapped_model_compiles_in_one_graph():
    norms = [norms_of(make_model(kind, "cpu"))[0] for kind in ("llama", "gemma", "gpt2")]
    theirs, x = torch.nn.Sequential(*norms, torch.nn.RMSNorm(32)), torch.randn(3, 32)
    ours = opkiln.torch.swap_norms(copy.deepcopy(theirs))
    torch.testing.assert_close(
        torch.compile(ours, backend="aot_eager", fullgraph=True)(x), theirs(x)
    )


class ChannelsFirstLayerNorm(torch.nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.mT).mT


class EpsOutsideRMSNorm(LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x * (x.pow(2).mean(-1, keepdim=True).rsqrt() + self.variance_epsilon)


class TrainingRMSNorm(LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x) * 2 if self.training else super().forward(x)


class BranchingRMSNorm(LlamaRMSNorm):
    def forward(self, x):
        return x if x.shape[0] == 7 else super().forward(x)


class RoundingRMSNorm(LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x.to(torch.bfloat16))


def test_what_only_looks_like_a_norm_is_left_alone_and_named():
    kinds = (
        ChannelsFirstLayerNorm,
        EpsOutsideRMSNorm,
        TrainingRMSNorm,
        BranchingRMSNorm,
        RoundingRMSNorm,
    )
    hooked = LlamaRMSNorm(8)
    hooked.forward = lambda x: x
    model = torch.nn.Sequential(
        *(kind(8) for kind in kinds), hooked, torch.nn.GroupNorm(2, 8)
    ).eval()
    with pytest.warns(UserWarning, match="swap_norms leaves") as caught:
        opkiln.torch.swap_norms(model)
    (warning,) = caught
    assert all(kind.__name__ in str(warning.message) for kind in (*kinds, LlamaRMSNorm))
    assert not any(isinstance(module, OURS) for module in model)


@pytest.mark.parametrize("kept", [0, 3], ids=["ZeRO-3", "FSDP1"])
def test_a_weight_that_is_whole_only_during_a_call(kept):
    norm, x = LlamaRMSNorm(8), torch.randn(2, 8)
    whole = torch.nn.init.uniform_(norm.weight).data
    expected, norm.weight.data = norm(x), whole[:kept]
    assert isinstance(opkiln.torch.swap_norms(norm), OURS)
    norm.weight.data = whole
    torch.testing.assert_close(norm(x), expected)


def test_training_under_zero_3(user, tmp_path):
    loopback = dict(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS=1)
    user.succeeds("deepspeed_zero_3.py", **deepspeed_environment(tmp_path), **loopback)


def test_zero_3_does_not_hide_a_weight_of_two_dimensions():
    norm = LlamaRMSNorm(0)
    norm.weight.ds_shape = torch.Size([2, 8])
    with pytest.warns(UserWarning, match="LlamaRMSNorm alone"):
        opkiln.torch.swap_norms(norm)
