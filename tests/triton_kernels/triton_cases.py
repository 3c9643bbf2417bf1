"""The regions and tangents that the recipes share."""

import contextlib
import functools
from unittest import mock

import torch
from support import assert_same, eager, leaf, variants
from support.haste import reset_compiler
from support.language_models import flat
from support.logit_losses import LOSSES, Logits, step_in
from torch.nn.attention.flex_attention import flex_attention

import lazybwd
from lazybwd.logits.chunked.kernel import Kernel

COLUMNS = 16

TANGENTS = {
    "dense": lambda rows: torch.randn(rows, COLUMNS),
    "transposed": lambda rows: torch.randn(COLUMNS, rows).t(),
    "16 of 17 columns": lambda rows: torch.randn(rows, COLUMNS + 1)[:, :COLUMNS],
    "16 of 32 columns": lambda rows: torch.randn(rows, 2 * COLUMNS)[:, COLUMNS:],
    "misaligned": lambda rows: torch.randn(rows * COLUMNS + 1)[1:].view(rows, COLUMNS),
    "aligned offset": lambda rows: torch.randn(rows * COLUMNS + 4)[4:].view(rows, COLUMNS),
    "expanded inner": lambda rows: torch.randn(rows, 1).expand(rows, COLUMNS),
    "expanded outer": lambda rows: torch.randn(1, COLUMNS).expand(rows, COLUMNS),
    "expanded scalar": lambda rows: torch.randn(()).expand(rows, COLUMNS),
}

INTERPRETED = [layout for layout in TANGENTS if layout not in ("16 of 32 columns", "aligned offset")]
"""Those two differ from their unaligned neighbours only in the vector loads of the PTX."""

HEADS = {
    "plain": (LOSSES["plain"], torch.float32),
    "with everything": (lambda z, t, y: flat((z / 2).tanh() * 3, y, label_smoothing=0.1), torch.float16),
    "kl_div": (LOSSES["kl_div"], torch.float32),
    "jensen-shannon": (LOSSES["jensen-shannon"], torch.float32),
    "a trained column": (LOSSES["normalised by hand"], torch.float32),
    "the largest": (lambda z, t, y: z.half().float().max(-1).values.square().sum(), torch.float32),
}
"""Losses on logits, each with the type of those."""


def kernel_calls(loss, dtype, classes):
    """For each kernel with a gradient that the loss runs: its program, and the arguments of its first call."""
    calls, real = {}, Kernel.__call__

    def call(kernel, by_row, shared, tangent=None):
        if tangent is not None:
            calls.setdefault(kernel.program, ([each.clone() for each in by_row], shared, tangent))
        return real(kernel, by_row, shared, tangent)

    reset_compiler()
    model, teacher = (Logits(2, classes).to(dtype) for _ in range(2))
    debug = functools.partial(torch.compile, backend="lazybwd_eager")
    with mock.patch.object(Kernel, "__call__", call), mock.patch("lazybwd.logits.analysis.layers.LEAST_LOGITS", 0):
        step_in("outside", debug, model, teacher, loss)(model.batch(2)).backward()
    return calls


def pointwise(x, y):
    return (x.sin() * y,)


def normalised(x, y):
    return (torch.nn.functional.layer_norm(x, (COLUMNS,)) * y,)


def two_heads(x, y):
    """Zeros in place of the second tangent would give `y` a gradient."""
    return x.sin(), (x * y).cos()


def flexible(x, y):
    def heads(value):
        return value.view(1, 2, -1, COLUMNS)

    attended = flex_attention(heads(x), heads(y), heads(y), lambda score, batch, head, row, column: score * 0.5)
    return attended.view(x.shape), y.sin()


def mixed(table, weight, tokens):
    """Its gradients are a scatter, and a matmul in half precision that is cast."""
    return torch.nn.functional.embedding(tokens, table).half() @ weight.half()


def accumulating(watching):
    """Two backwards through `mixed`, eagerly and compiled. The second adds into `.grad`, within `watching`.

    Returns what that gave, the addresses of the `.grad`s, and a report.
    """

    def run(how, second):
        torch.manual_seed(1)
        table, weight, forward = leaf(2048, 64), leaf(64, 256), how(mixed)
        for context in (contextlib.nullcontext(), second):
            output = forward(table, weight, torch.randint(8, (32,)))
            with context as watched:
                output.backward(torch.randn_like(output) / 16)
        return watched, [table.grad, weight.grad]

    reset_compiler()
    _, expected = run(eager, contextlib.nullcontext())
    watched, actual = run(functools.partial(torch.compile, backend="lazybwd", fullgraph=True), watching)
    torch.testing.assert_close(actual, expected)
    return watched, [grad.data_ptr() for grad in actual], {"added": variants()[-1]["added_in_place"]}


def against_eager(region, tangents, watching, backend="lazybwd"):
    """Runs the region eagerly and compiled. A tangent of None leaves its output unused.

    The compiled backward runs within the context manager `watching`. Returns what that gave, and a report.
    """
    used = [index for index, tangent in enumerate(tangents) if tangent is not None]

    def start(how):
        torch.manual_seed(1)
        inputs = [leaf(*tangents[used[0]].shape) for _ in range(2)]
        outputs = how(region)(*inputs)

        def finish():
            torch.autograd.backward([outputs[index] for index in used], [tangents[index] for index in used])
            return outputs, [each.grad for each in inputs]

        return finish

    expected = start(eager)()
    before = lazybwd.stats()
    finish = start(functools.partial(torch.compile, backend=backend, fullgraph=True, dynamic=False))
    with watching as watched:
        actual = finish()
    after = lazybwd.stats()
    report = {name: after[name] - before[name] for name in ("variants", "copies", "fallbacks", "replays")}
    report["has_gradient"] = [gradient is not None for gradient in actual[1]]
    try:
        assert_same(actual, expected)
        report["difference"] = None
    except AssertionError as error:
        report["difference"] = str(error) or "None in place of a gradient, or the reverse"
    return watched, report
