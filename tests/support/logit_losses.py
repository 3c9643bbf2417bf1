"""Losses on logits, as training loops write them, and a model with a teacher that takes them in any place."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from support.language_models import BATCH, CLASSES, LENGTH, WIDTH, flat


def answers(labels):
    return torch.arange(labels.shape[1], device=labels.device).expand_as(labels) >= 3 * labels.shape[1] // 4


def picked(scores, labels):
    return scores.gather(-1, labels[..., None]).squeeze(-1)


def preferred(z, t, y):
    ours, theirs = ((picked(each[:, :-1].log_softmax(-1), y[:, 1:]) * answers(y)[:, 1:]).sum(1) for each in (z, t))
    return -F.logsigmoid(0.5 * (ours - theirs).diff()).mean()


def label_smoother(z, t, y):
    """As in transformers."""
    surprise, is_padding = -F.log_softmax(z[..., :-1, :].contiguous(), dim=-1), ~answers(y)[:, 1:, None]
    losses, spread = surprise.gather(dim=-1, index=y[:, 1:, None]), surprise.sum(dim=-1, keepdim=True)
    losses.masked_fill_(is_padding, 0.0)
    spread.masked_fill_(is_padding, 0.0)
    return 0.9 * losses.mean() + 0.1 * spread.mean() / z.shape[-1]


def one_text_at_a_time(z, t, y):
    """As in TRL's GRPO."""
    z = z / 0.7
    scores = picked(z, y) - torch.stack([torch.logsumexp(text, dim=-1) for text in z])
    return ((scores - scores.detach()).exp() * answers(y) * scores.detach().sin()).sum() + scores.mean()


def entropy(z):
    return -(z.softmax(-1) * z.log_softmax(-1)).sum(-1)


def jensen_shannon(z, t, y):
    """As in TRL's GKD."""
    ours, theirs, beta = F.log_softmax(z / 2, dim=-1), F.log_softmax(t / 2, dim=-1), torch.tensor(0.3, dtype=z.dtype)
    mixture = torch.logsumexp(torch.stack([ours + torch.log(1 - beta), theirs + torch.log(beta)]), dim=0)
    parts = [F.kl_div(mixture, each, reduction="none", log_target=True) for each in (theirs, ours)]
    return (beta * parts[0] + (1 - beta) * parts[1]).sum() / y.numel()


def forward_kl(z, t, y):
    """As in torchtune."""
    products = torch.masked_fill(t.softmax(-1) * z.log_softmax(-1), torch.isinf(z), 0)
    return -(products.sum(-1).view(-1) * answers(y).view(-1)).sum() / answers(y).sum()


def stable_by_hand(z, t, y):
    shifted = z - z.amax(-1, keepdim=True).detach()
    return (shifted.exp().sum(-1).log() - picked(shifted, y)).mean()


def top_five(z, t, y):
    values, classes = t.topk(5)
    return -(values.softmax(-1) * z.log_softmax(-1).gather(-1, classes)).sum(-1).mean()


def hardest_rival(z, t, y):
    values, classes = z.max(-1)
    return flat(z, y) + (values * (classes != y)).mean()


def class_weights(z):
    return torch.linspace(0.5, 2, z.shape[-1], dtype=z.dtype, device=z.device)


def in_place(z, t, y):
    z = z * 2
    z /= 0.7
    return flat(z, y) + z.logsumexp(-1).mean()


def assigned(z, t, y):
    scores = z.logsumexp(-1) - picked(z, y)
    scores[:, 0] = 0
    return scores.mean()


LOSSES = {
    "plain": lambda z, t, y: flat(z, y),
    "shifted": lambda z, t, y: flat(z[:, :-1].contiguous().float(), y[:, 1:]),
    "masked labels": lambda z, t, y: flat(z, y.masked_fill(~answers(y), -100), label_smoothing=0.1),
    "classes in the middle": lambda z, t, y: F.cross_entropy(z.mT, y, reduction="none").square().mean(),
    "class weights": lambda z, t, y: flat(z, y.masked_fill(y % 5 == 0, -100), weight=class_weights(z)),
    "smoothed class weights": lambda z, t, y: flat(z, y, weight=class_weights(z), label_smoothing=0.2, ignore_index=3),
    "probabilities": lambda z, t, y: F.cross_entropy(
        z.flatten(0, 1), t.flatten(0, 1).softmax(1), class_weights(z), label_smoothing=0.1
    ),
    "nll_loss alone": lambda z, t, y: F.nll_loss(z.flatten(0, 1), y.flatten(), reduction="sum") / 7,
    "the last position": lambda z, t, y: F.cross_entropy(z[:, -1], y[:, 0]),
    "fewer classes": lambda z, t, y: flat(z[:, 1:, :-3], y[:, 1:] % 9),
    "classes ruled out": lambda z, t, y: flat(z.masked_fill(class_weights(z) > 1.9, -math.inf), y % 9),
    "indexed": lambda z, t, y: -z.flatten(0, 1).log_softmax(1)[torch.arange(y.numel()), y.flatten()].mean(),
    "chosen rows": lambda z, t, y: flat(z[torch.tensor([2, 0, 2])], y),
    "halves": lambda z, t, y: sum(flat(*part) for part in zip(z.chunk(2, 1), y.chunk(2, 1))),
    "preferred": preferred,
    "label smoother": label_smoother,
    "one text at a time": one_text_at_a_time,
    "z-loss": lambda z, t, y: flat(z, y) + 0.1 * z.logsumexp(-1).square().mean(),
    "entropy": lambda z, t, y: flat(z, y) - 0.3 * entropy(z / 1.5).mean(),
    "accuracy": lambda z, t, y: flat(z, y) * (1 + (z.detach().argmax(-1) > y).float().mean()),
    "normalised by hand": lambda z, t, y: -picked(z - z.logsumexp(-1, keepdim=True), y).mean(),
    "stable by hand": stable_by_hand,
    "a temperature for each row": lambda z, t, y: flat(z / (1 + y[..., None] % 3), y),
    "hardest rival": hardest_rival,
    "in place": in_place,
    "assigned": assigned,
    "kl_div": lambda z, t, y: F.kl_div((z / 2).log_softmax(-1), (t / 2).softmax(-1), reduction="batchmean"),
    "hard and soft": lambda z, t, y: (
        flat(z, y) + F.kl_div(z.log_softmax(-1), t.log_softmax(-1), reduction="sum", log_target=True) / y.numel()
    ),
    "jensen-shannon": jensen_shannon,
    "forward kl": forward_kl,
    "top five": top_five,
    "squared error": lambda z, t, y: F.mse_loss(z.log_softmax(-1), t.clamp(-0.5, 0.5)),
}
"""Each takes the logits, a teacher's, and labels."""

PLACES = ("outside", "inside", "behind a break", "compiled by itself")


class Logits(nn.Module):
    def __init__(self, width=WIDTH, classes=CLASSES):
        super().__init__()
        self.embed, self.body = nn.Embedding(classes, width), nn.Linear(width, width)
        self.head = nn.Linear(width, classes)

    def forward(self, ids):
        return self.head(self.body(self.embed(ids)).tanh())

    def batch(self, length=LENGTH):
        return torch.randint(self.embed.num_embeddings, (BATCH, length), device=self.body.weight.device)


def step_in(place, compile, model, teacher, loss, **arguments):
    """A function from a batch to its loss, which is written in that place."""

    def logits_of(forward, teach, ids):
        with torch.no_grad():
            target = teach(ids)
        return forward(ids), target

    def whole_step(ids):
        logits = logits_of(model, teacher, ids)
        if place == "behind a break":
            torch._dynamo.graph_break()
        return loss(*logits, ids)

    if place in ("inside", "behind a break"):
        return compile(whole_step, fullgraph=place == "inside", **arguments)
    forwards = compile(model, **arguments), compile(teacher, **arguments)
    reduce = compile(loss, **arguments) if place == "compiled by itself" else loss
    return lambda ids: reduce(*logits_of(*forwards, ids), ids)
