"""The label of each row, and the weight with which its score goes into a loss."""

from typing import NamedTuple

import torch
from torch import Tensor

from lazybwd.logits.recording.reductions import Loss


class Labels(NamedTuple):
    labels: Tensor
    weights: Tensor
    """These two are zero for an ignored row."""
    is_labelled: Tensor
    denominator: Tensor
    """Of a mean."""

    @staticmethod
    def of(target: Tensor, loss: Loss | None, dtype: torch.dtype) -> "Labels":
        """Without a `loss` the scores are only picked."""
        labels, one = target.reshape(-1), torch.ones((), dtype=dtype, device=target.device)
        is_labelled = torch.ones_like(labels, dtype=torch.bool) if loss is None else labels != loss.ignore_index
        labels = torch.where(is_labelled, labels, 0)
        weights = counts = torch.where(is_labelled, one, 0)
        if loss and loss.class_weights is not None:  # A label out of range is refused later.
            counts = counts * loss.class_weights.to(dtype)[labels.clamp(0, len(loss.class_weights) - 1)]
            weights = counts if loss.weighs_rows else weights
        return Labels(labels, -weights if loss else weights, is_labelled, counts.sum())

    def only(self, is_needed: Tensor) -> "Labels":
        return self._replace(weights=torch.where(is_needed, self.weights, 0), is_labelled=self.is_labelled & is_needed)

    def weighted(self, scores: Tensor) -> Tensor:
        """As in eager, only an ignored row's loss is zero whatever its logits are."""
        return torch.where(self.is_labelled, scores * self.weights, 0)
