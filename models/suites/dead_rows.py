"""Models that are given padded batches, so that many of their rows cannot reach the loss."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from models import packed
from models.heads.hand_tuned import IGNORED
from models.heads.post_training import answers
from models.settings import Settings
from models.suites.huggingface import Size, encoder
from models.suites.huggingface_any import own_loss
from models.task import BY_HAND, Batch, Task, Workload, regression

BERT = Size(encoder(4, 384, 6, 1536, vocab_size=4096), 16, 96)
LLAMA = Size(encoder(4, 256, 4, 1024, vocab_size=8192, tie_word_embeddings=True), 8, 160)
LONGEST_SHARES = (1, 0.85, 0.95, 0.9)
"""The longest text of each batch, as a share of the size's length."""
SHORTEST_SHARE = 0.2
"""The shortest text of a batch, as a share of its longest. With the others spread evenly, 40% is padding."""
PAD_TOKEN = 0

Texts = dict[str, Tensor]
"""The `input_ids` and the `attention_mask` of one batch."""
Build = Callable[[Size, Settings], Task]


def padded_texts(model: Any, size: Size, settings: Settings, shortest_share: float = SHORTEST_SHARE) -> list[Texts]:
    """Each batch is padded on the right to its own longest text, as a default collator does."""
    batches = []
    for share in LONGEST_SHARES:
        longest = round(share * size.length)
        ids = size.tokens(model, settings)[:, :longest]
        lengths = torch.linspace(longest, shortest_share * longest, len(ids)).round()[torch.randperm(len(ids))]
        is_text = torch.arange(longest) < lengths[:, None]
        batches.append({"input_ids": ids.masked_fill(~is_text, PAD_TOKEN), "attention_mask": is_text.long()})
    return batches


def second_half(texts: Texts) -> Tensor:
    """Labels for the second half of each text. The prompt before it and the padding have none."""
    return texts["input_ids"].masked_fill(~answers(texts["attention_mask"]), IGNORED)


def one_class_each(texts: Texts) -> Tensor:
    return torch.randint(2, (len(texts["input_ids"]),))


def labelled(model: Any, inputs: list[Texts], make_labels: Callable[[Texts], Tensor]) -> Task:
    """The model is given `labels`, and the loop reads only `.loss`."""
    batches = [Batch(kwargs={**each, "labels": make_labels(each)}) for each in inputs]
    return Task(model, batches, own_loss, lambda outputs: outputs.loss, unread_outputs=True)


def _masked_mean_loss(hidden: Tensor, batch: Batch) -> Tensor:
    mask = batch.kwargs["attention_mask"][..., None].to(hidden.dtype)
    return regression((hidden * mask).sum(1) / mask.sum(1), batch)


def pooled(model: Any, inputs: list[Texts]) -> Task:
    """The masked mean of the last hidden state is fitted to a target, outside the compiled model."""
    width = model.config.hidden_size
    batches = [Batch(kwargs=each, target=torch.randn(len(each["input_ids"]), width)) for each in inputs]
    return Task(model, batches, _masked_mean_loss, lambda outputs: outputs.last_hidden_state, unread_outputs=True)


def classification(size: Size, settings: Settings) -> Task:
    model = size.create("BertForSequenceClassification", settings)
    task = labelled(model, padded_texts(model, size, settings), one_class_each)
    return replace(task, rewrites={BY_HAND: packed.classification})


def embeddings(size: Size, settings: Settings) -> Task:
    model = size.create("BertModel", settings)
    return replace(pooled(model, padded_texts(model, size, settings)), rewrites={BY_HAND: packed.embeddings})


def instruction_tuning(size: Size, settings: Settings) -> Task:
    model = size.create("LlamaForCausalLM", settings)
    task = labelled(model, padded_texts(model, size, settings), second_half)
    return replace(task, rewrites={BY_HAND: packed.instruction_tuning})


def skipping_padding(build: Build) -> Build:
    return lambda size, settings: replace(build(size, settings), lazybwd_options={"skip_padding": True})


def unpadded_embeddings(size: Size, settings: Settings) -> Task:
    """Every mask is all ones. The length still changes at each step."""
    model = size.create("BertModel", settings)
    return pooled(model, padded_texts(model, size, settings, shortest_share=1))


def rarely_full_embeddings(size: Size, settings: Settings) -> Task:
    """The loop settles on padded batches, and is then timed on batches that have no padding."""
    task = unpadded_embeddings(size, settings)
    padded = pooled(task.model, padded_texts(task.model, size, settings)).batches
    # The region for dynamic shapes is compiled during the first cycle, and has a whole warm-up after it.
    return replace(task, opening_batches=padded * (1 + math.ceil(settings.warmup / len(padded))))


def _workload(name: str, group: str, build: Build, size: Size) -> Workload:
    return Workload(name, "huggingface", group, partial(build, size))


WORKLOADS = [
    _workload("rows_classification", "target", classification, BERT),
    _workload("rows_embeddings", "target", embeddings, BERT),
    _workload("rows_embeddings_skip_padding", "target", skipping_padding(embeddings), BERT),
    _workload("rows_instruction_tuning", "target", instruction_tuning, LLAMA),
    _workload("rows_instruction_tuning_skip_padding", "target", skipping_padding(instruction_tuning), LLAMA),
    _workload("rows_embeddings_unpadded", "control", unpadded_embeddings, BERT),
    _workload("rows_embeddings_rarely_full", "control", rarely_full_embeddings, BERT),
]
