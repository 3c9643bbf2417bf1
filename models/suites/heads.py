"""Language models whose head is a large share of the step. They are given `labels`, and most read only `.loss`."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from models.heads import rewrites
from models.heads.hand_tuned import IGNORED
from models.settings import Settings
from models.suites.huggingface import Size, encoder
from models.suites.huggingface_any import own_loss
from models.task import Batch, Task, Workload

LLAMA = Size(encoder(6, 192, 3, 768, vocab_size=8192, tie_word_embeddings=True), 4, 256)
BERT = Size(encoder(6, 192, 3, 768, vocab_size=6144), 8, 128)
MASKED_SHARE = 0.15
MASK_TOKEN = 1


def _task(model: Any, inputs_and_labels: list[tuple[Tensor, Tensor]], settings: Settings) -> Task:
    """The batches are the micro-batches of one step."""
    return Task(
        model,
        [Batch(kwargs={"input_ids": ids, "labels": labels}) for ids, labels in inputs_and_labels],
        own_loss,
        lambda outputs: outputs.loss,
        rewrites=rewrites.available(settings.device),
        unread_outputs=True,
        micro_batches=len(inputs_and_labels),
    )


def instruction_tuning(size: Size, settings: Settings) -> Task:
    """The first half of each text is a prompt, which has no labels."""
    model = size.create("LlamaForCausalLM", settings)
    is_prompt = torch.arange(size.length) < size.length // 2
    texts = [size.tokens(model, settings) for _ in range(2)]
    return _task(model, [(ids, ids.masked_fill(is_prompt, IGNORED)) for ids in texts], settings)


def with_lora(task: Task) -> Task:
    from peft import LoraConfig, get_peft_model

    # By default half of LoRA's weights start at zero, which makes the gradients of the other half zero.
    config = LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return replace(task, model=get_peft_model(task.model, config))


def lora(size: Size, settings: Settings) -> Task:
    return with_lora(instruction_tuning(size, settings))


def masked_lm(size: Size, settings: Settings) -> Task:
    model = size.create("BertForMaskedLM", settings)
    ids = size.tokens(model, settings)
    is_masked = torch.randperm(ids.numel()).view_as(ids) < round(MASKED_SHARE * ids.numel())
    return _task(model, [(ids.masked_fill(is_masked, MASK_TOKEN), ids.masked_fill(~is_masked, IGNORED))], settings)


def pretraining(size: Size, settings: Settings) -> Task:
    model = size.create("LlamaForCausalLM", settings)
    ids = size.tokens(model, settings)
    return _task(model, [(ids, ids.clone())], settings)


def _loss_after_accuracy(read: tuple[Tensor, Tensor], batch: Batch) -> Tensor:
    """A loop would log the accuracy. Only the cost of computing it matters here."""
    loss, logits = read
    (logits.argmax(-1)[:, :-1] == batch.kwargs["labels"][:, 1:]).float().mean()
    return loss


def reading_logits(size: Size, settings: Settings) -> Task:
    """The loop reads the logits at every step, before the backward."""
    task = pretraining(size, settings)
    return Task(task.model, task.batches, _loss_after_accuracy, lambda outputs: (outputs.loss, outputs.logits))


_workload = partial(Workload, suite="huggingface", group="target")
WORKLOADS = [
    _workload("head_instruction_tuning", build=partial(instruction_tuning, LLAMA)),
    _workload("head_lora", build=partial(lora, LLAMA)),
    _workload("head_masked_lm", build=partial(masked_lm, BERT)),
    _workload("head_pretraining", build=partial(pretraining, LLAMA)),
    _workload("head_reading_logits", build=partial(reading_logits, LLAMA)),
]
