"""Models at the sizes that fill an H100. On a CPU the same code builds small ones, so that it can be checked there."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from models.settings import Settings
from models.suites import dead_rows, heads, huggingface, losses, timm_models
from models.suites.huggingface import Size, encoder
from models.task import Task, Workload, classification

LLAMA = Size(encoder(16, 2048, 32, 8192, num_key_value_heads=8, vocab_size=128_256, tie_word_embeddings=True), 2, 2048)
"""The shape of Llama 3.2 1B."""
WIDE_LLAMA = Size(
    encoder(8, 2048, 32, 8192, num_key_value_heads=8, vocab_size=32_000, tie_word_embeddings=False), 1, 1024
)
"""Half of those layers, to compile within a short part's time, and a vocabulary that does not outweigh them."""
BERT = Size(encoder(12, 768, 12, 3072), 32, 512, "google-bert/bert-base-uncased")
SHALLOW_LLAMA = Size({**LLAMA.config, "num_hidden_layers": 4}, 4, 2048)
"""A quarter of Llama 3.2 1B's layers, so that three such workloads compile side by side in the time and the memory.

The head is then half of the matmuls, where in the whole model it is a fifth.
"""
SMALL_BERT = Size(huggingface.SMALL_TEXT, 2, 16)


def _sized(build: Callable[[Any, Settings], Task], large: Any, small: Any, settings: Settings) -> Task:
    with torch.device(settings.device):  # A billion random weights take a CPU half a minute.
        task = build(small if settings.device == "cpu" else large, settings)
    return replace(task, by_hand=False)


def _classifier(name: str, size: tuple[int, int, dict[str, Any]], settings: Settings) -> Task:
    batch, side, changes = size
    model = timm_models.create(name, settings.pretrained, **changes)
    return Task(model, [timm_models.images(settings.batch_size or batch, (3, side, side))], classification)


def _workload(name: str, suite: str, build: Callable[[Any, Settings], Task], large: Any, small: Any) -> Workload:
    return Workload(name, suite, "gpu", partial(_sized, build, large, small))


_IMAGENET: tuple[int, int, dict[str, Any]] = (128, 224, {})
_SMALL_VIT = (2, 32, {**timm_models.PATCHES, "depth": 1, "num_heads": 2})
_WIDE_LLAMAS = (WIDE_LLAMA, huggingface.SMALL_WIDE_LLAMA)
_STUDENTS = (replace(LLAMA, config={**LLAMA.config, "num_hidden_layers": 4}), huggingface.SMALL_LLAMA)
_SMALL_HEAD = encoder(1, 32, 2, 128, vocab_size=512, tie_word_embeddings=True)
_HEAD_LLAMAS = (SHALLOW_LLAMA, Size(_SMALL_HEAD, 16, 64))
_PADDED_BERTS = (BERT, Size(encoder(2, 64, 2, 256, vocab_size=512), 16, 64))
_PADDED_LLAMAS = (replace(SHALLOW_LLAMA, batch=8, length=1024), Size(_SMALL_HEAD | encoder(2, 64, 2, 256), 16, 64))
_LOSS_LLAMAS = (replace(SHALLOW_LLAMA, batch=8, length=1024), losses.SMALL)
_PADDED = {
    "classification": (dead_rows.classification, *_PADDED_BERTS),
    "embeddings": (dead_rows.embeddings, *_PADDED_BERTS),
    "embeddings_skip_padding": (dead_rows.skipping_padding(dead_rows.embeddings), *_PADDED_BERTS),
    "instruction_tuning": (dead_rows.instruction_tuning, *_PADDED_LLAMAS),
    "instruction_tuning_skip_padding": (dead_rows.skipping_padding(dead_rows.instruction_tuning), *_PADDED_LLAMAS),
}
WORKLOADS = [
    _workload("gpu_llama_labels", "huggingface", huggingface.labels, LLAMA, huggingface.SMALL_LLAMA),
    _workload("gpu_llama_hidden_states", "huggingface", huggingface.embeddings, LLAMA, huggingface.SMALL_LLAMA),
    _workload("gpu_llama_distillation", "huggingface", huggingface.distillation, *_STUDENTS),
    _workload("gpu_llama_accumulation", "huggingface", huggingface.accumulation, *_WIDE_LLAMAS),
    _workload("gpu_llama_optimizer_in_hooks", "huggingface", huggingface.optimizer_in_hooks, *_WIDE_LLAMAS),
    _workload("gpu_head_instruction_tuning", "huggingface", heads.instruction_tuning, *_HEAD_LLAMAS),
    _workload("gpu_head_lora", "huggingface", heads.lora, *_HEAD_LLAMAS),
    _workload("gpu_head_masked_lm", "huggingface", heads.masked_lm, BERT, Size(_SMALL_HEAD, 16, 64)),
    _workload("gpu_head_pretraining", "huggingface", heads.pretraining, *_HEAD_LLAMAS),
    _workload("gpu_head_reading_logits", "huggingface", heads.reading_logits, *_HEAD_LLAMAS),
    *(_workload(f"gpu_rows_{name}", "huggingface", *build_and_sizes) for name, build_and_sizes in _PADDED.items()),
    *(_workload(f"gpu_loss_{name}", "huggingface", build, *_LOSS_LLAMAS) for name, build in losses.BUILDS.items()),
    _workload("gpu_bert", "huggingface", huggingface.text_classification, BERT, SMALL_BERT),
    _workload("gpu_vit", "timm", partial(_classifier, "vit_base_patch16_224"), _IMAGENET, _SMALL_VIT),
    _workload("gpu_resnet", "timm", partial(_classifier, "resnet50"), _IMAGENET, (2, 64, timm_models.SMALL_RESNET)),
]
