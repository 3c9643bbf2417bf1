"""One operator of PyTorch's database, through lazybwd and beside eager."""

import functools
import logging
import random
import warnings

import torch
from support.haste import reset_compiler
from torch.utils import _pytree as pytree

import lazybwd
from lazybwd._torch.eager.engine import topological_order

GOOD = {"pass", "fallback", "stock fails too", "not compiled", "eager fails"}
STOCK = {"lazybwd": "inductor", "lazybwd_eager": "aot_eager"}
TOLERANCE = 1e-3


@functools.cache
def differentiable_operators():
    # Importing the database freezes torch.backends' flags and reseeds, so it waits until it is needed.
    from torch.testing._internal.common_methods_invocations import op_db

    return {op.full_name: op for op in op_db if op.supports_autograd and dtype_for(op)}


def dtype_for(op):
    supported = op.supported_backward_dtypes("cpu")
    return next((dtype for dtype in (torch.float32, torch.float64, torch.complex64) if dtype in supported), None)


def tangent(output, layout):
    size = list(output.shape)

    def draw(size):
        return torch.randn(size, dtype=output.dtype)

    if not size or layout == "contiguous":
        return draw(size)
    if layout == "permuted":
        return draw(size[::-1]).permute(*reversed(range(len(size))))
    if layout == "expanded":
        return draw([*size[:-1], 1]).expand(size)
    return draw([*size[:-1], 2 * size[-1] + 1])[..., 1::2]


def is_differentiable(value):
    return isinstance(value, torch.Tensor) and value.requires_grad and value.layout is torch.strided


class Case:
    """The operator on one sample, with one more output so that all of its own tangents can be undefined."""

    def __init__(self, op, sample):
        self.op, self.sample = op, sample
        self.inputs = [
            t for t in pytree.tree_leaves((sample.input, sample.args, sample.kwargs)) if is_differentiable(t)
        ]
        self.extra = torch.randn(3, requires_grad=True)

    def function(self):
        call = self.op.op

        def with_extra_output(extra, first, args, kwargs):
            return extra.sin(), call(first, *args, **kwargs)

        return with_extra_output

    def backwards(self):
        """The tangents' layout, and which outputs are used."""
        count = len(self.outputs(self.function()))
        own = list(range(1, count))
        if not own:
            return []
        layouts = [(layout, [0, *own]) for layout in ("contiguous", "permuted", "expanded", "sliced")]
        alone = [own[:1], own[-1:]] if len(own) > 1 else []
        return layouts + [("permuted", used) for used in ([0], *alone)]

    def outputs(self, function):
        torch.manual_seed(0)
        extra, result = function(self.extra, self.sample.input, self.sample.args, self.sample.kwargs)
        result = self.sample.output_process_fn_grad(result)
        leaves = pytree.tree_leaves(tuple(result) if isinstance(result, tuple) else result)
        return [extra, *filter(is_differentiable, leaves)]

    def gradients(self, function, layout, used):
        outputs = self.outputs(function)
        torch.manual_seed(1)
        ends = [outputs[index] for index in used]
        tangents = [tangent(end, layout) for end in ends]
        before = [each.clone() for each in tangents]
        gradients = torch.autograd.grad(ends, [self.extra, *self.inputs], tangents, allow_unused=True)
        torch.testing.assert_close(tangents, before, rtol=0, atol=0, msg="a tangent was written to")
        return [None if each is None else each.to_dense() for each in gradients]


def mismatch(got, want, *, none_is_zeros=False):
    for index, (mine, eagers) in enumerate(zip(got, want)):
        if none_is_zeros and eagers is None:
            continue
        if (mine is None) != (eagers is None):
            return f"gradient {index} is {'' if mine is None else 'not '}None"
        scale = 1 if eagers is None or not eagers.numel() else max(1, eagers.abs().nan_to_num(0, 0, 0).max().item())
        try:
            torch.testing.assert_close(mine, eagers, rtol=TOLERANCE, atol=TOLERANCE * scale / 10, equal_nan=True)
        except AssertionError as error:
            return f"gradient {index}: {' '.join(str(error).split())[:160]}"
    return None


def first_line(error):
    lines = [line for line in str(error).splitlines() if line.strip() and not line.endswith("raised:")]
    return f"{type(error).__name__}: {lines[0][:160] if lines else ''}"


def compiled(case, backend):
    options = {"fallback_random": True} if backend in ("lazybwd", "inductor") else None
    return torch.compile(case.function(), backend=backend, dynamic=False, options=options)


def problem(case, function, layout, used, want, **keywords):
    try:
        reason = mismatch(case.gradients(function, layout, used), want, **keywords)
    except Exception as error:
        return "error", first_line(error)
    return reason and ("wrong", reason)


def check_sample(case, backend):
    reset_compiler()
    function, stock, outcomes = compiled(case, backend), compiled(case, STOCK[backend]), []
    try:
        backwards = case.backwards()
    except Exception as error:
        return [("eager fails", first_line(error))]
    for layout, used in backwards:
        try:
            want = case.gradients(case.function(), layout, used)
        except Exception as error:
            outcomes.append(("eager fails", first_line(error)))
            continue
        fallbacks = lazybwd.stats()["fallbacks"]
        if found := problem(case, function, layout, used, want):
            kind, reason = found
            # Stock's zeros for None are no excuse for ours, and neither is its error for our wrong gradient.
            stocks = problem(case, stock, layout, used, want, none_is_zeros=True)
            excused = stocks and (kind == "error" or stocks[0] == "wrong") and "None" not in reason[:24]
            outcomes.append(
                ("stock fails too" if excused else kind, reason if excused else f"{layout} {used}: {reason}")
            )
        elif lazybwd.stats()["fallbacks"] > fallbacks:
            outcomes.append(("fallback", next(r for region in lazybwd.explain().regions for r in region["fallbacks"])))
        else:
            outcomes.append(
                ("pass", "") if was_compiled(case, function) else ("not compiled", "a view, or a graph break")
            )
    return outcomes


def was_compiled(case, function):
    """Whether the operator's own outputs come from a region, and not just the extra one."""
    _, result = function(case.extra, case.sample.input, case.sample.args, case.sample.kwargs)
    inputs = {id(each) for each in case.inputs}
    nodes = [each.grad_fn for each in pytree.tree_leaves(result) if is_differentiable(each) and id(each) not in inputs]
    return any(
        node.name().startswith("CompiledFunction") for node in topological_order([node for node in nodes if node])
    )


def check_operator(op, backend, inputs, seed):
    """An outcome and a reason for each backward that was tried."""
    torch.set_num_threads(1)
    torch._logging.set_logs(dynamo=logging.ERROR)
    torch.manual_seed(seed)
    outcomes = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        samples = list(op.sample_inputs("cpu", dtype_for(op), requires_grad=True))
        random.Random(seed).shuffle(samples)
        # Layouts only differ for tensors of several dimensions, so those samples come first.
        samples.sort(key=lambda sample: not has_layouts(sample.input))
        for sample in samples[:inputs]:
            outcomes += check_sample(Case(op, sample), backend)
    return outcomes


def has_layouts(value):
    tensors = [each for each in pytree.tree_leaves(value) if isinstance(each, torch.Tensor)]
    return any(sum(size > 1 for size in each.shape) > 1 and each.numel() for each in tensors)
