"""A linear layer and its mean cross-entropy, as an expert who owns the training loop would write them."""

from typing import Any

import torch
import torch._dynamo
from torch import Tensor, nn

from models.task import Compile

IGNORED = -100


def chunk_rows(device: torch.device) -> int:
    """Enough rows for a matmul to run at full speed."""
    return 128 if device.type == "cpu" else 2048


def matmul_dtype(weight: Tensor) -> torch.dtype:
    kind = weight.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype


def _loss_and_gradient(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The sum of the rows' losses, and its gradient by the logits."""
    exact = logits.float()
    largest = exact.amax(1, keepdim=True)
    powers = (exact - largest).exp()
    total = powers.sum(1, keepdim=True)
    loss = (largest + total.log() - exact.gather(1, labels[:, None])).sum()
    is_label = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device) == labels[:, None].int()
    return loss, (powers * (1 / total) - is_label.float()).to(logits.dtype)


def grad_of(parameter: Tensor) -> Tensor:
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad


class WithGradient(torch.autograd.Function):
    """Makes `loss` a function of `hidden`, given the gradient of the one by the other."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, loss: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, tangent: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0] * tangent, None, None


class ChunkedHead:
    """Goes through the labelled rows by chunks, and computes every gradient in the forward.

    The layer's own gradients go straight into `.grad`, so each loss must get one backward, whose tangent is `tangent`.
    """

    def __init__(self, layer: nn.Linear, tangent: float, compile: Compile, rows: int | None = None) -> None:
        """`rows` is the size of a chunk, if it is not the device's usual one."""
        self._layer, self._tangent = layer, tangent
        self._rows = rows or chunk_rows(layer.weight.device)
        self._loss_and_gradient = compile(_loss_and_gradient)

    def __call__(self, hidden: Tensor, labels: Tensor, labelled: Tensor) -> Tensor:
        """`labelled` has the indices of the rows whose label is not ignored."""
        if not torch.is_grad_enabled():
            return self._loss_alone(hidden, labels, labelled)
        dtype = matmul_dtype(self._layer.weight)
        with torch.no_grad(), torch.autocast(hidden.device.type, enabled=False):
            weight = self._layer.weight.to(dtype)
            bias = None if self._layer.bias is None else self._layer.bias.to(dtype)
            loss, gradient = hidden.new_zeros((), dtype=torch.float32), torch.zeros_like(hidden)
            share = 1 / len(labelled)
            for rows in labelled.split(self._rows):
                inputs = hidden.index_select(0, rows).to(dtype)
                chunk_loss, by_inputs = self._chunk(inputs, labels.index_select(0, rows), weight, bias, share)
                loss.add_(chunk_loss, alpha=share)
                gradient.index_add_(0, rows, by_inputs.to(gradient.dtype), alpha=share)
        return WithGradient.apply(hidden, loss, gradient)

    def _loss_alone(self, hidden: Tensor, labels: Tensor, labelled: Tensor) -> Tensor:
        sums = [
            nn.functional.cross_entropy(self._layer(hidden[rows]).float(), labels[rows], reduction="sum")
            for rows in labelled.split(self._rows)
        ]
        return torch.stack(sums).sum() / len(labelled)

    def _chunk(
        self, inputs: Tensor, labels: Tensor, weight: Tensor, bias: Tensor | None, share: float
    ) -> tuple[Tensor, Tensor]:
        """The sum of these rows' losses, and its gradient by `inputs`."""
        logits = nn.functional.linear(inputs, weight, bias)
        for tensor in (logits, labels):  # The last chunk is shorter, and would otherwise be compiled again.
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        loss, by_logits = self._loss_and_gradient(logits, labels)
        del logits
        layer, scale = self._layer, share * self._tangent
        if layer.weight.requires_grad and layer.weight.dtype == weight.dtype:
            grad_of(layer.weight).addmm_(by_logits.T, inputs, alpha=scale)
        elif layer.weight.requires_grad:  # Under autocast, `.grad` is wider than the matmul's operands.
            grad_of(layer.weight).add_(by_logits.T @ inputs, alpha=scale)
        if layer.bias is not None and layer.bias.requires_grad:
            grad_of(layer.bias).add_(by_logits.sum(0), alpha=scale)
        return loss, by_logits @ weight
