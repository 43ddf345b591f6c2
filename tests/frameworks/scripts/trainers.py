"""Fine-tunes a pretrained model under a real trainer, with clipping, mixed precision and a resume.

    trainers.py FOLDER TRAINER...

The judge is an unbroken run with torch's AdamW. Ours resumes from torch's checkpoint and our own.
"""

import copy
import logging
import sys
import warnings
from pathlib import Path
from pydoc_data.topics import topics

import opkiln.torch
import torch
import transformers

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
STEPS, BREAK, LIMIT = 6, 3, 0.5
# With this eps, a step depends on the clipping.
OPTIONS = dict(lr=1e-3, weight_decay=0.1, eps=1e-4)


class Classifier(torch.nn.Module):
    """Tells two passages of Python's reference manual apart. It keeps every loss."""

    def __init__(self, encoder):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.head, self.losses = copy.deepcopy(encoder), torch.nn.Linear(384, 2), []

    def forward(self, input_ids, labels):
        logits = self.head(self.encoder(input_ids).last_hidden_state.mean(1))
        loss = torch.nn.functional.cross_entropy(logits.float(), labels)
        self.losses.append(loss.item())
        return {"loss": loss}


def schedule(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / (2 * STEPS))


def with_lightning(model, optimizer, data, folder, steps, resumes, limit):
    import pytorch_lightning as lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return [optimizer], [schedule(optimizer)]

    trainer = lightning.Trainer(
        accelerator="cpu",
        precision="bf16-mixed",
        gradient_clip_val=limit,
        max_epochs=steps,
        barebones=True,
    )
    batches = torch.utils.data.DataLoader(data, len(data))
    trainer.fit(Task(), batches, ckpt_path=folder / "last.ckpt" if resumes else None)
    if steps == BREAK:
        trainer.save_checkpoint(folder / "last.ckpt")


def with_accelerate(model, optimizer, data, folder, steps, resumes, limit):
    import accelerate

    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, schedule(optimizer))
    if resumes:
        accelerator.load_state(folder)
    for _ in range(BREAK if resumes else 0, steps):
        accelerator.backward(model(**torch.utils.data.default_collate(data))["loss"])
        if limit:
            accelerator.clip_grad_norm_(model.parameters(), limit)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    if steps == BREAK:
        accelerator.save_state(folder)


def with_trainer(model, optimizer, data, folder, steps, resumes, limit):
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        bf16=True,
        max_steps=steps,
        max_grad_norm=limit or 0,
        per_device_train_batch_size=len(data),
        save_strategy="steps" if steps == BREAK else "no",
        report_to="none",
        disable_tqdm=True,
    )
    optimizers = optimizer, schedule(optimizer)
    trainer = transformers.Trainer(model, arguments, train_dataset=data, optimizers=optimizers)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume_from_checkpoint=resumes)


def check(train, encoder, data, folder):
    def run(module, steps, resumes=False, limit=LIMIT, **options):
        model = Classifier(encoder)
        optimizer = module.AdamW(model.parameters(), **OPTIONS, **options)
        train(model, optimizer, data, folder, steps, resumes, limit)
        return model

    def weights(model):
        return torch.nn.utils.parameters_to_vector(model.parameters()).detach()

    expected = run(torch.optim, STEPS)
    assert expected.losses[-1] < 0.5 * expected.losses[0], expected.losses
    moved = (weights(expected) - weights(Classifier(encoder))).norm()
    # First the trainer clips, and then the optimizer does.
    for writer, options in [
        (torch.optim, {}),
        (opkiln.torch, dict(limit=None, max_grad_norm=LIMIT)),
    ]:
        first, second = run(writer, BREAK, **options), run(opkiln.torch, STEPS, True, **options)
        # bfloat16 turns a last bit of a weight into a larger difference now and then.
        torch.testing.assert_close(
            first.losses + second.losses, expected.losses, rtol=0.02, atol=1e-3
        )
        error = (weights(second) - weights(expected)).norm() / moved
        assert error < 0.02, error


def main():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    quiet = dict(hidden_dropout_prob=0, attention_probs_dropout_prob=0, add_pooling_layer=False)
    encoder = transformers.AutoModel.from_pretrained(MODEL, **quiet).train()
    encoder.embeddings.requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    data = [
        {"input_ids": row, "labels": label}
        for label, topic in enumerate(["with", "lambda"])
        for row in torch.tensor(tokenizer(topics[topic][:400]).input_ids[:32]).view(2, 16)
    ]
    for name in sys.argv[2:]:
        check(globals()[f"with_{name}"], encoder, data, Path(sys.argv[1], name))
        print(name)


main()
