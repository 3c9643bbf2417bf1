"""Times reading tangents in place against copying them, for `mode="max-autotune"`.

Meanwhile it holds one set of gradients, the backward's temporaries, the tangents in question, and for each dtype a
buffer as large as the largest saved tensor.
"""

import functools
from collections.abc import Mapping
from dataclasses import replace

import torch

from lazybwd._torch.aot import inductor
from lazybwd._torch.fx.symbols import evaluate_all
from lazybwd.compiler import variant
from lazybwd.compiler.plan import Plan
from lazybwd.compiler.variant import Call, Variant
from lazybwd.core.restride import copied
from lazybwd.core.signature import ArgIndex, Signature
from lazybwd.graph.specs import TensorSpec


def can_time(plan: Plan, call: Call) -> bool:
    """The timing runs on made-up inputs, which is only safe for PyTorch's own pure operators at known sizes."""
    described = all(isinstance(plan.args.specs[arg], TensorSpec) for arg in call.pruned.reads)
    return plan.settings.autotunes and described and call.pruned.graph.is_pure


def copying_wins(plan: Plan, signature: Signature, call: Call) -> bool:
    in_place = replace(signature, donates=False)
    settings = plan.settings.without_cudagraphs()
    contenders = [variant.build(plan, way, call, settings) for way in (in_place, replace(in_place, layouts=()))]
    sizes = plan.args.symbols.bind(call.symbols)
    specs = {arg: plan.args.specs[arg] for arg in call.pruned.reads}
    traced = {
        arg: replace(spec, size=evaluate_all(spec.size, sizes), stride=evaluate_all(spec.stride, sizes), offset=0)
        for arg, spec in specs.items()
    }
    # This is the step's peak, with every activation alive. So only the tangents in question get their own memory.
    inputs = _made_up(traced)
    for arg, layout in signature.layouts:
        real = replace(traced[arg], stride=call.stride(arg), offset=int(not layout.aligned))
        inputs |= _made_up({arg: real})

    def run(contender: Variant) -> None:
        to_copy = dict(signature.layouts).keys() - dict(contender.signature.layouts).keys()
        tensors = [copied(tensor, traced[arg].stride) if arg in to_copy else tensor for arg, tensor in inputs.items()]
        contender.run([*call.symbols_for(contender.signature), *tensors])

    device = specs[next(arg for arg, _ in signature.layouts)].device
    with torch.no_grad():
        reading, copying = (inductor.milliseconds(functools.partial(run, built), device) for built in contenders)
    return copying < reading


def _made_up(specs: Mapping[ArgIndex, TensorSpec]) -> dict[ArgIndex, torch.Tensor]:
    """Views of one buffer for each dtype and device.

    Zero is a valid index, and one half gives no NaN or denormal that would slow a kernel down.
    """
    buffers: dict[tuple[torch.dtype, torch.device], torch.Tensor] = {}
    for spec in sorted(specs.values(), key=_extent, reverse=True):
        if (spec.dtype, spec.device) not in buffers:
            fill = 0.5 if spec.differentiable else 0
            buffers[spec.dtype, spec.device] = torch.full((_extent(spec),), fill, dtype=spec.dtype, device=spec.device)
    return {arg: buffers[s.dtype, s.device].as_strided(s.size, s.stride, s.offset) for arg, s in specs.items()}


def _extent(spec: TensorSpec) -> int:
    return spec.offset + 1 + sum((n - 1) * step for n, step in zip(spec.size, spec.stride)) if all(spec.size) else 1
