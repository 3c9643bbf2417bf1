"""The ways to write the loss of a head. To add one, add an entry to `HEAD_LOSSES`."""

import torch
import torch.nn.functional as F


def labels_for(logits):
    """About a third are ignored."""
    labels = torch.arange(logits.shape[0]) * 7 % (logits.shape[1] * 3 // 2)
    return labels.masked_fill(labels >= logits.shape[1], -100)


def by_token(logits):
    return F.cross_entropy(logits, labels_for(logits), reduction="none")


HEAD_LOSSES = {
    "mean_loss": lambda z: F.cross_entropy(z, labels_for(z)),
    "shifted_loss": lambda z: F.cross_entropy(z[:-1].contiguous(), labels_for(z)[1:], reduction="sum") / z.shape[0],
    "capped_loss": lambda z: F.cross_entropy((z / 2).tanh() * 2, labels_for(z), label_smoothing=0.25),
    "middle_loss": lambda z: F.nll_loss(z.t()[None].log_softmax(1), labels_for(z)[None]),
    "weighted_loss": lambda z: (by_token(z) * (labels_for(z) % 4)).mean(),
    "token_losses": lambda z: by_token(z)[:, None],
    "every_token_loss": lambda z: F.cross_entropy(z, labels_for(z).clamp_min(0), reduction="none")[:, None],
}
