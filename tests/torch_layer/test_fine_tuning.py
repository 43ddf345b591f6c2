"""A pretrained model, real text, and torch's optimizer as the judge."""

import copy
from pydoc_data.topics import topics

import numpy as np
import opkiln
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
LR, WEIGHT_DECAY = 1e-4, 0.1


def losses(model, batches, update):
    curve = []
    for number, batch in enumerate(batches, start=1):
        loss = model(batch, labels=batch).loss
        loss.backward()
        update(number)
        model.zero_grad()
        curve.append(loss.item())
    return np.array(curve)


def test_distilgpt2_follows_the_loss_curve_of_torch_adamw():
    # Two passages of Python's reference manual, in turn, so that few steps learn a lot.
    tokens = AutoTokenizer.from_pretrained(MODEL)(topics["with"][:600], return_tensors="pt")
    batches = list(tokens.input_ids[0, :64].view(2, 1, 32)) * 3
    # Evaluation mode turns dropout off.
    theirs = AutoModelForCausalLM.from_pretrained(MODEL).eval()
    ours = copy.deepcopy(theirs)

    optimizer = torch.optim.AdamW(theirs.parameters(), LR, weight_decay=WEIGHT_DECAY, fused=True)
    expected = losses(theirs, batches, lambda _: optimizer.step())

    adam, params = opkiln.load_op("cpu_adam"), list(ours.parameters())
    m, v = ([torch.zeros_like(param) for param in params] for _ in "mv")

    def update(number):
        grads = [param.grad for param in params]
        adam.step(params, grads, m, v, step=number, lr=LR, weight_decay=WEIGHT_DECAY)

    actual = losses(ours, batches, update)
    assert (expected[-2:] < 0.75 * expected[:2]).all()
    np.testing.assert_allclose(actual, expected, rtol=1e-3, equal_nan=False)
