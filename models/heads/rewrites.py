"""Contenders that compile a Hugging Face model's body with stock, and take its loss in a way of their own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.heads.hand_tuned import IGNORED, ChunkedHead, chunk_rows, matmul_dtype
from models.task import Compile, Rewrite, Task

HAND_TUNED, LINEAR_CROSS_ENTROPY, LIGER = "hand-tuned", "linear_cross_entropy", "liger"
Forward = Callable[..., Tensor]


class Body(nn.Module):
    """A causal language model or BERT, up to its last linear layer. Every rewrite compiles this same graph."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        model = model.get_base_model() if hasattr(model, "peft_config") else model
        self.is_causal = model.config.model_type != "bert"
        self.layers = model.base_model
        self.transform = nn.Identity() if self.is_causal else model.cls.predictions.transform
        self.head: nn.Linear = model.get_output_embeddings()

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.transform(self.layers(input_ids=input_ids).last_hidden_state).flatten(0, 1)

    def targets(self, labels: Tensor) -> Tensor:
        """The label of each row that `forward` returns."""
        return (F.pad(labels[:, 1:], (0, 1), value=IGNORED) if self.is_causal else labels).flatten()


def hand_tuned(task: Task, compile: Compile) -> Forward:
    body = Body(task.model)
    compiled, head = compile(body), ChunkedHead(body.head, 1 / task.micro_batches, compile)

    def forward(input_ids: Tensor, labels: Tensor) -> Tensor:
        targets = body.targets(labels)
        # This waits for a GPU, so it comes before the body's kernels are queued.
        labelled = (targets != IGNORED).nonzero().flatten()
        return head(compiled(input_ids), targets, labelled)

    return forward


def _with_loss(loss: Callable[[Tensor, nn.Linear, Tensor], Tensor], task: Task, compile: Compile) -> Forward:
    """The loss is not compiled: stock would only call it as it is, and PyTorch's would then copy its gradients."""
    body = Body(task.model)
    compiled = compile(body)
    return lambda input_ids, labels: loss(compiled(input_ids), body.head, body.targets(labels))


def _linear_cross_entropy(hidden: Tensor, head: nn.Linear, targets: Tensor) -> Tensor:
    # Left to itself it takes far smaller chunks, and is slower.
    options = nn.LinearCrossEntropyOptions(batch_chunk_size=chunk_rows(hidden.device))
    dtype = matmul_dtype(head.weight)  # Its chunked operator has no rule for autocast.
    bias = None if head.bias is None else head.bias.to(dtype)
    with torch.autocast(hidden.device.type, enabled=False):
        return F.linear_cross_entropy(
            hidden.to(dtype), head.weight.to(dtype), targets, linear_bias=bias, options=options
        )


def _liger() -> dict[str, Rewrite]:
    try:
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss
    except ImportError:
        return {}
    fused = LigerFusedLinearCrossEntropyLoss()
    return {LIGER: partial(_with_loss, lambda hidden, head, targets: fused(head.weight, hidden, targets, head.bias))}


def available(device: str) -> dict[str, Rewrite]:
    rewrites: dict[str, Rewrite] = {HAND_TUNED: hand_tuned}
    if hasattr(nn, "LinearCrossEntropyOptions"):
        rewrites[LINEAR_CROSS_ENTROPY] = partial(_with_loss, _linear_cross_entropy)
    return rewrites | (_liger() if torch.device(device).type == "cuda" else {})
