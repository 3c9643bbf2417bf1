"""The ways to write a head: its logits, its loss, and what follows that. To add one, add an entry to a table."""

import fuzz_namesakes as users
import torch
import torch.nn.functional as F


def labels_for(logits, shift):
    """About a third are ignored."""
    labels = (torch.arange(logits.shape[0]) * 7 + shift) % (logits.shape[1] * 3 // 2)
    return labels.masked_fill(labels >= logits.shape[1], -100)


def by_token(logits, labels):
    return F.cross_entropy(logits, labels, reduction="none")


HEAD_LOSSES = {
    "mean_loss": lambda y, z: F.cross_entropy(z, y),
    "shifted_loss": lambda y, z: F.cross_entropy(z[:-1].contiguous(), y[1:], reduction="sum") / z.shape[0],
    "capped_loss": lambda y, z: F.cross_entropy((z / 2).tanh() * 2, y, label_smoothing=0.25),
    "middle_loss": lambda y, z: F.nll_loss(z.t()[None].log_softmax(1), y[None]),
    "weighted_loss": lambda y, z: (by_token(z, y) * (y % 4)).mean(),
    "token_losses": lambda y, z: by_token(z, y)[:, None],
    "every_token_loss": lambda y, z: by_token(z, y.clamp_min(0))[:, None],
}

LOGITS_FORMS = [
    "{}",
    "{}",
    "{0}.view(-1, {0}.shape[-1])",
    "{}[1:].contiguous()",
    "{}.float()",
    "{}.clone()",
    "{} * 0.5",
    "{}.div_(3)",
    "({} / 2).tanh() * 2",
]
"""A loss may go on from these."""
RETURNED_FORMS = [
    "{}.detach()",
    "{}.detach().float()",
    "{}.transpose(0, -1)",
    "{}[None]",
    "{}[..., 1:]",
    "{}.bfloat16()",
]
"""No loss goes on from these."""
AFTER_THE_LOSS = ["loss = loss / 4", "loss = loss + {}.square().mean()", "loss *= 0.5", "loss += {}.mean()"]
"""Each may take the head's hidden state."""

USERS_LOSSES = {
    "function_called_cross_entropy": lambda y, z: users.cross_entropy(z, y),
    "function_called_mul": lambda y, z: F.cross_entropy(users.mul(z, 2.0), y),
    "function_called_mean": lambda y, z: users.mean(by_token(z, y)),
    "operator_called_tanh": lambda y, z: F.cross_entropy(users.OPERATORS.tanh(z), y),
    "operator_called_clone": lambda y, z: F.cross_entropy(users.OPERATORS.clone(z), y),
}
