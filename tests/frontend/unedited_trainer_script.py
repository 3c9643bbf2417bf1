"""Trains a GPT-2 with `Trainer` on every rank, in eager and then compiled. Run by test_workers.py."""

import sys

import torch
import transformers

VOCABULARY = 8192


def pad(rows):
    tokens = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    labels = tokens.masked_fill((tokens == 0) | (torch.arange(tokens.size(1)) < 12), -100)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": labels}


def updates(compiles, bf16):
    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_embd": 128, "n_head": 2, "vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0))
    before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    texts = [
        {"input_ids": torch.randint(1, VOCABULARY, (length,))} for length in torch.randint(20, 48, (128,)).tolist()
    ]
    arguments = transformers.TrainingArguments(
        "checkpoints",
        use_cpu=True,
        max_steps=7,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        optim="sgd",
        learning_rate=0.1,
        bf16=bf16,
        torch_compile=compiles,
        ddp_backend="gloo",
        ddp_bucket_cap_mb=1,  # So that Dynamo splits the graph, as it does a large model's.
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, data_collator=pad, train_dataset=texts)
    trainer.train()
    assert trainer.accelerator.num_processes == 2
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach() - before


if __name__ == "__main__":
    results = {"eager": updates(False, "--bf16" in sys.argv), "compiled": updates(True, "--bf16" in sys.argv)}
    torch.save(results | {"stats": sys.modules["lazybwd"].stats()}, f"{torch.distributed.get_rank()}.pt")
