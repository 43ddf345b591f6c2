"""Open-Sora shards its T5 only if the norms are apex's."""

import sys

import torch
from training import assert_close, assert_is_opkilns
from transformers import AutoTokenizer, T5ForConditionalGeneration
from transformers.models.t5 import modeling_t5

MODEL = "google-t5/t5-small"

model = T5ForConditionalGeneration.from_pretrained(MODEL).eval()
tokenizer = AutoTokenizer.from_pretrained(MODEL)
prompt = tokenizer("translate English to German: The house is wonderful.", return_tensors="pt")
tokens = model.generate(**prompt, max_new_tokens=12)
with torch.no_grad():
    logits = model(**prompt, decoder_input_ids=tokens).logits
    encoded = model.encoder.half()(**prompt).last_hidden_state
if sys.argv[1] == "record":
    torch.save((tokens, logits, encoded), "stock.pt")

norm = model.encoder.final_layer_norm
assert norm.__class__.__name__ == "FusedRMSNorm", "Recovering T5LayerNorm needs apex's FusedRMSNorm"
assert (norm.normalized_shape, norm.eps) == ((512,), 1e-6)
assert_is_opkilns(sys.modules[modeling_t5.T5LayerNorm.__module__].__file__)

stock_tokens, stock_logits, stock_encoded = torch.load("stock.pt")
assert tokenizer.decode(tokens[0], skip_special_tokens=True) == "Das Haus ist wunderbar."
assert torch.equal(tokens, stock_tokens)
assert_close(logits, stock_logits, 1e-4)
assert encoded.dtype == torch.float16
assert_close(encoded, stock_encoded, 5e-3)

from transformers import Trainer  # noqa: E402, F401
