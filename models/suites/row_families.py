"""Two layers of each family of models, on batches that are just large enough for their dead rows to be skipped.

Each is built as a user would build it: only its sizes and its dropout are set, and nothing for the compiler's sake.
There are two layers because the last one often has fewer live rows than the others.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from models.heads.hand_tuned import IGNORED
from models.settings import Settings
from models.suites.dead_rows import (
    PAD_TOKEN,
    Build,
    Texts,
    labelled,
    one_class_each,
    padded_texts,
    pooled,
    second_half,
    skipping_padding,
)
from models.suites.heads import MASKED_SHARE, with_lora
from models.suites.huggingface import Size, encoder
from models.suites.huggingface_any import without_dropout
from models.task import Task, Workload

LAYERS, WIDTH, HEADS, INNER = 2, 64, 4, 256
BATCH, LENGTH = 18, 64
TOKENS = {"vocab_size": 576, "pad_token_id": PAD_TOKEN, "bos_token_id": 1, "eos_token_id": 2}
"""With this vocabulary the logits of every batch exceed 2 MiB of float32, so a language model's head goes by chunks."""

_LAYERS = encoder(LAYERS, WIDTH, HEADS, INNER)
_T5_LAYERS = {"num_layers": LAYERS, "num_heads": HEADS, "d_model": WIDTH, "d_kv": WIDTH // HEADS, "d_ff": INNER}
TEXT = Size(_LAYERS | TOKENS, BATCH, LENGTH)
GROUPED = Size(_LAYERS | TOKENS | {"num_key_value_heads": HEADS // 2, "head_dim": WIDTH // HEADS}, BATCH, LENGTH)
DISTILBERT = Size({"n_layers": LAYERS, "dim": WIDTH, "n_heads": HEADS, "hidden_dim": INNER, **TOKENS}, BATCH, LENGTH)
GPT2 = Size({"n_layer": LAYERS, "n_embd": WIDTH, "n_head": HEADS, **TOKENS}, BATCH, LENGTH)
T5 = Size(_T5_LAYERS | TOKENS | {"decoder_start_token_id": PAD_TOKEN}, BATCH, LENGTH // 2)
VIT = Size(_LAYERS | {"image_size": 28, "patch_size": 4}, BATCH + 2)


def _create(kind: str, size: Size) -> Any:
    import transformers

    model_class = getattr(transformers, kind)
    return model_class(without_dropout(model_class.config_class(**size.config)))


def _with_labels(kind: str, make_labels: Callable[[Texts], Tensor], size: Size, settings: Settings) -> Task:
    model = _create(kind, size)
    return labelled(model, padded_texts(model, size, settings), make_labels)


def _with_loss_outside(kind: str, size: Size, settings: Settings) -> Task:
    model = _create(kind, size)
    return pooled(model, padded_texts(model, size, settings))


def _every_token(texts: Texts) -> Tensor:
    return texts["input_ids"].masked_fill(texts["attention_mask"] == 0, IGNORED)


def _a_few_tokens(texts: Texts) -> Tensor:
    return _every_token(texts).masked_fill(torch.rand(texts["input_ids"].shape) > MASKED_SHARE, IGNORED)


_llama = partial(_with_labels, "LlamaForCausalLM", second_half)


def _llama_with_lora(size: Size, settings: Settings) -> Task:
    return with_lora(_llama(size, settings))


def _qwen_padded_on_the_left(size: Size, settings: Settings) -> Task:
    model = _create("Qwen3ForCausalLM", size)
    inputs = [{name: each.flip(1) for name, each in texts.items()} for texts in padded_texts(model, size, settings)]
    return labelled(model, inputs, second_half)


def _t5(size: Size, settings: Settings) -> Task:
    """The targets have other lengths than the sources, and only their labels tell of their padding."""
    model = _create("T5ForConditionalGeneration", size)
    targets = iter(padded_texts(model, replace(size, length=size.length * 3 // 4), settings))
    return labelled(model, padded_texts(model, size, settings), lambda _: _every_token(next(targets)))


def _vit(size: Size, settings: Settings) -> Task:
    """Images have no padding. The dead rows are in the last layer, of which the classifier reads one token."""
    model = _create("ViTForImageClassification", size)
    count, side = settings.batch_size or size.batch, model.config.image_size
    images = [{"pixel_values": torch.randn(count, 3, side, side)} for _ in range(2)]
    return labelled(model, images, lambda _: torch.randint(2, (count,)))


def _workload(name: str, build: Build, size: Size) -> Workload:
    return Workload(f"small_rows_{name}", "huggingface", "accuracy", partial(build, size))


WORKLOADS = [
    _workload("bert", partial(_with_labels, "BertForSequenceClassification", one_class_each), TEXT),
    _workload("bert_skip_padding", skipping_padding(partial(_with_loss_outside, "BertModel")), TEXT),
    _workload("distilbert", partial(_with_labels, "DistilBertForMaskedLM", _a_few_tokens), DISTILBERT),
    _workload("roberta", partial(_with_loss_outside, "RobertaModel"), TEXT),
    _workload("gpt2", partial(_with_labels, "GPT2LMHeadModel", _every_token), GPT2),
    _workload("llama", partial(_with_labels, "LlamaForSequenceClassification", one_class_each), GROUPED),
    _workload("llama_lora", _llama_with_lora, GROUPED),
    _workload("llama_skip_padding", skipping_padding(_llama), GROUPED),
    _workload("qwen", _qwen_padded_on_the_left, GROUPED),
    _workload("t5", _t5, T5),
    _workload("vit", _vit, VIT),
]
