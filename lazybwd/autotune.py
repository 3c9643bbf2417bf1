"""Times reading tangents in place against copying them, for `mode="max-autotune"`."""

import functools
from dataclasses import replace

import torch

from lazybwd import variant
from lazybwd._torch import inductor
from lazybwd._torch.shapes import TensorSpec, evaluate_all
from lazybwd.plan import Plan
from lazybwd.restride import copied
from lazybwd.signature import Signature
from lazybwd.variant import Call, Variant


def can_time(plan: Plan, call: Call) -> bool:
    """The contest runs on made-up inputs, which is only safe for PyTorch's own pure operators at known sizes."""
    described = all(isinstance(plan.specs[position], TensorSpec) for position in call.pruned.reads)
    return plan.settings.autotunes and described and call.pruned.graph.is_pure


def copying_wins(plan: Plan, signature: Signature, call: Call) -> bool:
    in_place = replace(signature, donates=False)
    settings = plan.settings.without_cudagraphs()
    contenders = [variant.build(plan, each, call, settings) for each in (in_place, replace(in_place, layouts=()))]
    sizes = plan.symbols.bind(call.symbols)
    traced = {position: evaluate_all(plan.specs[position].stride, sizes) for position in call.pruned.reads}
    arrived = {**traced, **{position: call.shapes[position][1] for position, _ in signature.layouts}}
    inputs = {p: _made_up(plan.specs[p], evaluate_all(plan.specs[p].size, sizes), arrived[p]) for p in traced}

    def run(contender: Variant) -> None:
        to_copy = dict(signature.layouts).keys() - dict(contender.signature.layouts).keys()
        tensors = [copied(tensor, traced[p]) if p in to_copy else tensor for p, tensor in inputs.items()]
        contender.run([*call.symbols_for(contender.signature), *tensors])

    device = plan.specs[signature.layouts[0][0]].device
    with torch.no_grad():
        reading, copying = (inductor.milliseconds(functools.partial(run, each), device) for each in contenders)
    return copying < reading


def _made_up(spec: TensorSpec, size: tuple[int, ...], stride: tuple[int, ...]) -> torch.Tensor:
    """Zero is a valid index, and one half gives no NaN or denormal that would slow a kernel down."""
    extent = 1 + sum((n - 1) * step for n, step in zip(size, stride)) if all(size) else 0
    fill = 0.5 if spec.differentiable else 0
    return torch.full((extent,), fill, dtype=spec.dtype, device=spec.device).as_strided(size, stride)
