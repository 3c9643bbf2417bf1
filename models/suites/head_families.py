"""One layer of each family of language models, with a head that is just large enough to go by chunks.

Each is built as a user would build it: only its sizes and its dropout are set, and nothing for the compiler's sake.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from models.heads.hand_tuned import IGNORED
from models.settings import Settings
from models.suites import nanogpt
from models.suites.huggingface import encoder
from models.suites.huggingface_any import own_loss, without_dropout
from models.task import Batch, Task, Workload

HEADS, LENGTH = 2, 64
MEL_BINS, FRAMES = 8, 16
BATCHES = 2
"""They differ in how many labels they ignore, so that a count which is kept from an earlier step is found out."""
SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


@dataclass(frozen=True)
class Shape:
    width: int
    classes: int
    batch: int

    @classmethod
    def of(cls, settings: Settings) -> "Shape":
        """The logits are 2 MiB of float32 on a CPU. A GPU needs 64 MiB, and a matmul that is worth leaving out."""
        width, classes, batch = (32, 512, 16) if settings.device == "cpu" else (256, 8192, 64)
        return cls(width, classes, settings.batch_size or batch)

    def tokens(self) -> Tensor:
        return torch.randint(len(SPECIAL_TOKENS), self.classes, (self.batch, LENGTH))

    def labels(self, index: int, ignored: int) -> Tensor:
        """A quarter of the first batch's are ignored, and half of the second's."""
        return self.tokens().masked_fill(torch.rand(self.batch, LENGTH) < (index + 1) / 4, ignored)


def _text(shape: Shape) -> dict[str, Any]:
    return encoder(1, shape.width, HEADS, 2 * shape.width)


def _decoder(shape: Shape) -> dict[str, Any]:
    return _text(shape) | {"num_key_value_heads": 1, "head_dim": shape.width // HEADS}


def _gemma(shape: Shape) -> dict[str, Any]:
    # Random weights give small logits, which the usual cap of 30 would leave as they are.
    return _decoder(shape) | {"final_logit_softcapping": 0.5}


def _gpt2(shape: Shape) -> dict[str, Any]:
    return {"n_layer": 1, "n_embd": shape.width, "n_head": HEADS}


def _t5(shape: Shape) -> dict[str, Any]:
    sizes = {"d_model": shape.width, "d_kv": shape.width // HEADS, "d_ff": 2 * shape.width}
    return {"num_layers": 1, "num_heads": HEADS, "decoder_start_token_id": 0, **sizes}


def _whisper(shape: Shape) -> dict[str, Any]:
    stack = {"layers": 1, "attention_heads": HEADS, "ffn_dim": 2 * shape.width}
    stacks = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in stack.items()}
    audio = {"num_mel_bins": MEL_BINS, "max_source_positions": FRAMES // 2}
    return {"d_model": shape.width, "decoder_start_token_id": 1, **stacks, **audio}


def _hugging_face(kind: str, sizes: Callable[[Shape], dict[str, Any]], settings: Settings) -> Task:
    import transformers

    shape, model_class = Shape.of(settings), getattr(transformers, kind)
    config = model_class.config_class(vocab_size=shape.classes, **SPECIAL_TOKENS, **sizes(shape))
    model = model_class(without_dropout(config))
    batches = []
    for index in range(BATCHES):
        is_text = model.main_input_name == "input_ids"
        inputs = shape.tokens() if is_text else torch.randn(shape.batch, MEL_BINS, FRAMES)
        batches.append(Batch(kwargs={model.main_input_name: inputs, "labels": shape.labels(index, IGNORED)}))
    return Task(model, batches, own_loss, lambda outputs: outputs.loss, unread_outputs=True)


def _nanogpt(settings: Settings) -> Task:
    shape = Shape.of(settings)
    model = nanogpt.GPT(1, shape.width, HEADS, shape.classes, LENGTH)
    batches = [Batch((shape.tokens(), shape.labels(index, nanogpt.IGNORED))) for index in range(BATCHES)]
    return Task(model, batches, own_loss, lambda outputs: outputs[1], unread_outputs=True)


_workload = partial(Workload, suite="huggingface", group="accuracy")
WORKLOADS = [
    _workload("head_gpt2", build=partial(_hugging_face, "GPT2LMHeadModel", _gpt2)),
    _workload("head_llama", build=partial(_hugging_face, "LlamaForCausalLM", _decoder)),
    _workload("head_qwen", build=partial(_hugging_face, "Qwen3ForCausalLM", _decoder)),
    _workload("head_gemma", build=partial(_hugging_face, "Gemma2ForCausalLM", _gemma)),
    _workload("head_t5", build=partial(_hugging_face, "T5ForConditionalGeneration", _t5)),
    _workload("head_bert", build=partial(_hugging_face, "BertForMaskedLM", _text)),
    _workload("head_whisper", build=partial(_hugging_face, "WhisperForConditionalGeneration", _whisper)),
    _workload("head_nanogpt", build=_nanogpt),
]
