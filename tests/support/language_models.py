"""A language model whose head may go by chunks, with the forms that its loss is written in."""

import torch
import torch.nn.functional as F
from torch import nn

from support.comparison import eager
from support.profiling import operators_run
from support.reports import counts

BATCH, LENGTH, WIDTH, CLASSES = 3, 14, 8, 50


def flat(logits, labels, **keywords):
    return F.cross_entropy(logits.reshape(-1, logits.size(-1)), labels.reshape(-1), **keywords)


def by_token(logits, labels):
    return flat(logits, labels, reduction="none").view(labels.shape)


def padded_labels(logits, labels):
    return flat(logits.float(), F.pad(labels, (0, 1), value=-100)[..., 1:].contiguous())


def masked(logits, labels):
    mask = labels % 3 > 0
    return (by_token(logits, labels) * mask).sum() / mask.sum()


LOSSES = {
    "mean": flat,
    "sum over a count": lambda z, y: flat(z.float(), y, reduction="sum") / (y >= 0).sum(),
    "padded labels": padded_labels,
    "sliced logits": lambda z, y: flat(z[..., :-1, :].contiguous(), y[..., 1:].contiguous()),
    "every other row": lambda z, y: flat(z[1:, ::2], y[1:, ::2]),
    "the last row": lambda z, y: F.cross_entropy(z[:, -1], y[:, -1].abs() % CLASSES),
    "classes in the middle": lambda z, y: F.cross_entropy(z.transpose(1, 2), y),
    "permuted and sliced": lambda z, y: F.cross_entropy(z.permute(1, 2, 0).contiguous()[1:], y.t()[1:]),
    "time first": lambda z, y: F.cross_entropy(z.transpose(0, 1).flatten(0, 1), y.t().flatten()),
    "its own sizes": lambda z, y: F.cross_entropy(z.view(z.size(0) * z.size(1), -1), y.view(z.shape[0] * z.shape[1])),
    "a module": lambda z, y: nn.CrossEntropyLoss(ignore_index=3)(z.flatten(0, 1), y.flatten().clamp_min(3)),
    "nll_loss": lambda z, y: F.nll_loss(z.log_softmax(-1).view(-1, z.size(-1)), y.view(-1)),
    "nll_loss in the middle": lambda z, y: F.nll_loss(F.log_softmax(z.mT, dim=1, dtype=torch.float32), y),
    "smoothed": lambda z, y: flat(z, y, label_smoothing=0.2),
    "scaled": lambda z, y: flat(3 * z / 0.7, y),
    "scaled by a tensor": lambda z, y: flat(z / ((y >= 0).float().mean() + 1), y),
    "capped": lambda z, y: flat(torch.tanh(z / 0.5) * 2, y, label_smoothing=0.1),
    "capped by a sigmoid": lambda z, y: flat(5 * torch.sigmoid(z.float() / 0.3), y),
    "in float64": lambda z, y: flat(z.double(), y),
    "masked": masked,
    "a mean for each text": lambda z, y: (by_token(z, y).sum(1) / (1 + (y >= 0).sum(1))).mean(),
    "squared by token": lambda z, y: by_token(z, y).square().mean(),
    "squared and capped": lambda z, y: flat(z.tanh() * 3, y, reduction="none", label_smoothing=0.1).square().sum(),
}


class LanguageModel(nn.Module):
    def __init__(self, loss=flat, *, tied=False, returned=True, width=WIDTH, classes=CLASSES):
        super().__init__()
        self.embed, self.body = nn.Embedding(classes, width), nn.Linear(width, width)
        self.head, self.loss, self.returned = nn.Linear(width, classes, bias=not tied), loss, returned
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, ids, labels):
        logits = self.head(self.body(self.embed(ids)).tanh())
        return self.loss(logits, labels), logits if self.returned else None

    def batch(self, labelled=0.7, length=LENGTH):
        ids, labels = torch.randint(self.embed.num_embeddings, (2, BATCH, length)).to(self.body.weight.device)
        return ids.clone(), labels.masked_fill(torch.rand(labels.shape).to(ids.device) >= labelled, -100)


def chunked(compile, model, **arguments):
    """Compiles it, and asserts that each forward goes by chunks. Without arguments, a forward draws a batch."""
    forward = compile(model, **arguments)

    def by_chunks(*batch):
        before = counts("chunked_forwards")
        outputs = forward(*(batch or model.batch()))
        assert compile is eager or counts("chunked_forwards") > before, "the head did not go by chunks"
        return outputs

    return by_chunks


def errors_against_float64(compile, model, dtype, *, autocast, length=LENGTH, scale=1.0):
    """For the loss and each gradient, the error of the compiled model and that of eager."""
    batch, device = model.batch(length=length), model.body.weight.device.type

    def results(forward):
        model.zero_grad()
        with torch.autocast(device, dtype, enabled=autocast):
            loss = forward(*batch)[0]
        (loss * scale).backward()
        return [loss.detach().double(), *(each.grad.double() for each in model.parameters())]

    model.to(torch.float32 if autocast else dtype)
    ours, eagers = results(chunked(compile, model)), results(model)
    loss, model.loss = model.loss, lambda z, y: loss(z.as_subclass(_StaysWide), y)
    return _errors(ours, eagers, results(model.double()))


def errors_when_added_in_place(compile, model, autocast):
    """As `errors_against_float64`, in bfloat16, for a head with few rows in a loop that keeps its `.grad`."""
    model.to(torch.float32 if autocast else torch.bfloat16)
    batch, cast = model.batch(), torch.autocast(model.body.weight.device.type, torch.bfloat16, enabled=autocast)

    def results(forward):
        model.zero_grad(set_to_none=False)
        (loss := forward(*batch)[0]).backward()
        return [loss.detach().double(), *(each.grad.double() for each in model.parameters())]

    forward = cast(compile(model))
    for each in (cast(model), forward):
        results(each)
    assert "lazybwd::add_partial_matmul" in operators_run(lambda: results(forward))
    return _errors(results(forward), results(cast(model)), results(model.double()))


def head_error_ratios(compile, loss, *, autocast, device="cpu", rows=150):
    """For the two gradients of a bare head in bfloat16, its error against float64 over eager's."""
    hidden, weight = (
        torch.randn(rows, 64, device=device).bfloat16(),
        torch.randn(301, 64, device=device).bfloat16() / 16,
    )
    labels = torch.randint(len(weight), (1, rows), device=device)

    def region(hidden, weight):
        logits = F.linear(hidden, weight)
        return LOSSES[loss](logits.to(torch.promote_types(logits.dtype, torch.float32)), labels)

    def gradients(forward, *inputs):
        inputs = [each.detach().requires_grad_() for each in inputs]
        with torch.autocast(hidden.device.type, torch.bfloat16, enabled=autocast):
            value = forward(*inputs)
        return torch.autograd.grad(value / 3, inputs)

    inputs = hidden, weight.float() if autocast else weight
    ours, eagers = gradients(compile(region), *inputs), gradients(region, *inputs)
    assert counts("chunked_forwards") == [1]
    return [a / b for a, b, _ in _errors(ours, eagers, gradients(region, hidden.double(), weight.double()))]


def _errors(ours, eagers, exact):
    return [((a - x).norm().item(), (b - x).norm().item(), x.norm().item()) for a, b, x in zip(ours, eagers, exact)]


class _StaysWide(torch.Tensor):
    def float(self):
        return self


def assert_errors_are_of_eagers_size(errors):
    for ours, eagers, size in errors[1:]:
        assert ours <= 2 * eagers + 1e-6 * size, errors
    ours, eagers, size = errors[0]
    assert ours <= 2 * eagers + 3e-4 * size, errors  # The error of one number may be small by luck.
