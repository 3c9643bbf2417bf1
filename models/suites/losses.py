"""Language models whose loss is written in the training loop, on the logits that the compiled model returns."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.heads import post_training, rewrites
from models.heads.post_training import TEMPERATURE, preference_loss
from models.settings import Settings
from models.suites import dead_rows
from models.suites.huggingface import Size, encoder
from models.task import Batch, Compile, Rewrite, Task, Workload

UNPADDED = replace(dead_rows.LLAMA, batch=4, length=256)
SMALL = Size(encoder(1, 32, 2, 64, vocab_size=8192, tie_word_embeddings=True), 8, 48)
SMALL_ON_A_DEVICE = Size(encoder(1, 256, 2, 512, vocab_size=32768, tie_word_embeddings=True), 48, 64)
"""The logits of these two are just large enough to go by chunks."""


class WithAFrozenModel(nn.Module):
    """A model and its reference or teacher. Each is compiled by itself, and this `forward` is the training loop's."""

    def __init__(self, size: Size, settings: Settings) -> None:
        super().__init__()
        self.trained, self.frozen = (size.create("LlamaForCausalLM", settings) for _ in range(2))
        self.frozen.requires_grad_(False)

    def forward(self, **inputs: Tensor) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            frozen = self.frozen(**inputs).logits
        return self.trained(**inputs).logits, frozen


def _with_a_frozen_model(model: WithAFrozenModel, inputs: list[dict[str, Tensor]], loss: Any, by_hand: Any) -> Task:
    batches = [Batch(kwargs=each) for each in inputs]
    return Task(model, batches, loss, rewrites=by_hand, blocks=nn.Module.children, reduces_logits=True)


def _next_token_loss(logits: Tensor, batch: Batch) -> Tensor:
    ids = batch.kwargs["input_ids"]
    return F.cross_entropy(logits[:, :-1].reshape(-1, logits.size(-1)), ids[:, 1:].reshape(-1))


def _on_its_own_tokens(rewrite: Rewrite, task: Task, compile: Compile) -> Any:
    forward = rewrite(task, compile)
    return lambda input_ids: forward(input_ids, input_ids)


def outside(size: Size, settings: Settings) -> Task:
    model = size.create("LlamaForCausalLM", settings)
    by_hand = {name: partial(_on_its_own_tokens, each) for name, each in rewrites.available(settings.device).items()}
    batches = [Batch(kwargs={"input_ids": size.tokens(model, settings)})]
    return Task(model, batches, _next_token_loss, lambda outputs: outputs.logits, rewrites=by_hand, reduces_logits=True)


def _preference_loss(logits: tuple[Tensor, Tensor], batch: Batch) -> Tensor:
    """DPO. The first half of the texts are the chosen ones, and the second half of each text is its answer."""
    ids, is_answer = batch.kwargs["input_ids"][:, 1:], post_training.answers(batch.kwargs["attention_mask"])[:, 1:]
    wide = torch.promote_types(logits[0].dtype, torch.float32)  # An answer's sum in bfloat16 would be mostly noise.
    picked = (each[:, :-1].log_softmax(-1, dtype=wide).gather(-1, ids[..., None]).squeeze(-1) for each in logits)
    return preference_loss(*((each * is_answer).sum(1) for each in picked))


def preference(size: Size, settings: Settings) -> Task:
    model = WithAFrozenModel(size, settings)
    texts = dead_rows.padded_texts(model.trained, size, settings)
    return _with_a_frozen_model(model, texts, _preference_loss, post_training.for_preference(settings.device))


def _distillation_loss(logits: tuple[Tensor, Tensor], batch: Batch) -> Tensor:
    student, teacher = (each.flatten(0, 1) / TEMPERATURE for each in logits)
    return F.kl_div(student.log_softmax(-1), teacher.softmax(-1), reduction="batchmean")


def distillation(size: Size, settings: Settings) -> Task:
    model = WithAFrozenModel(size, settings)
    texts = [{"input_ids": size.tokens(model.trained, settings)}]
    return _with_a_frozen_model(model, texts, _distillation_loss, post_training.for_distillation(settings.device))


def _small(build: dead_rows.Build, settings: Settings) -> Task:
    return build(SMALL if settings.device == "cpu" else SMALL_ON_A_DEVICE, settings)


BUILDS: dict[str, dead_rows.Build] = {
    "outside": outside,
    "preference": preference,
    "preference_skip_padding": dead_rows.skipping_padding(preference),
    "distillation": distillation,
}
WORKLOADS = [
    *(
        Workload(
            f"loss_{name}",
            "huggingface",
            "target",
            partial(build, dead_rows.LLAMA if "preference" in name else UNPADDED),
        )
        for name, build in BUILDS.items()
    ),
    *(
        Workload(f"small_loss_{name}", "huggingface", "accuracy", partial(_small, build))
        for name, build in BUILDS.items()
    ),
]
