"""The real strides of a backward's arguments beside the traced ones, and the choice of which arguments to copy.

A copy is made before the call, as in stock. The GPU's rules rest on counted bytes and on cuBLAS's rule for alignment,
not on timings.

`mode="max-autotune"` times both ways instead. Meanwhile it holds one set of gradients, the backward's temporaries, the
tangents in question, and for each dtype a buffer as large as the largest saved tensor.
"""

import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from lazybwd._torch.aot import inductor
from lazybwd._torch.fx.symbols import Bindings, evaluate_all
from lazybwd.compiler import variant
from lazybwd.compiler.backward_args import BackwardArgs, SavedMetadata
from lazybwd.compiler.plan import Plan
from lazybwd.compiler.variant import Call, Ints, Variant
from lazybwd.core.layout import ALIGNMENT, PACKED, Layout, copied
from lazybwd.core.signature import ArgIndex, Signature
from lazybwd.core.values import Values
from lazybwd.graph import operators
from lazybwd.graph.specs import TensorSpec, spec
from lazybwd.passes.tangent_layout import fused_with, input_at, reads_of, takes_strides


@dataclass(frozen=True)
class InputLayout:
    arg: ArgIndex
    size: Ints
    stride: Ints
    traced_stride: Ints
    offset: int
    """In bytes."""
    layout: Layout | None
    """None if a kernel for the traced strides reads the argument correctly."""
    rows_aligned: tuple[bool, ...]
    """On a GPU, whether its own strides keep every row aligned, and whether the traced ones do."""

    @property
    def aligned(self) -> bool:
        return self.offset % ALIGNMENT == 0

    @property
    def facts(self) -> Hashable:
        """All that the choice between copying and reading in place depends on."""
        return self.arg, self.layout, bool(self.offset), self.aligned, self.rows_aligned


def of_call(args: BackwardArgs, reads: list[ArgIndex], metadata: SavedMetadata, parts: Values) -> list[InputLayout]:
    """The layout of each tangent in `reads`, and of each saved tensor there whose strides are not the traced ones."""
    read, found = set(reads), []
    traced_strides = args.dynamic_saved_strides(metadata.symbols)
    if metadata.strides != traced_strides:
        sizes = args.dynamic_saved_sizes(metadata.symbols)
        for arg, size, stride, traced in zip(args.dynamic_saved, sizes, metadata.strides, traced_strides):
            if arg in read and stride != traced:
                found.append(_layout(arg, args.specs[arg], size, stride, traced, 0))
    for arg, part in zip(args.tangents, parts):
        if arg in read and isinstance(part, torch.Tensor):
            size, spec = tuple(part.shape), args.specs[arg]
            traced = _dense_strides(size, spec.dense_order()) if spec.dynamic else spec.stride
            found.append(_layout(arg, spec, size, part.stride(), traced, part.storage_offset()))  # type: ignore[arg-type]
    return found


def _layout(arg: ArgIndex, spec: TensorSpec, size: Ints, stride: Ints, traced: Ints, offset: int) -> InputLayout:
    offset *= spec.dtype.itemsize
    aligned = spec.device.type == "cpu" or offset % ALIGNMENT == 0  # The CPU's kernels load unaligned anyway.
    differs = not aligned or any(n > 1 and have != want for n, have, want in zip(size, stride, traced))
    layout = Layout.of(size, stride, aligned=aligned, dynamic=spec.dynamic) if differs and all(size) else None
    strides = (stride, traced) if layout and spec.device.type != "cpu" else ()
    rows = tuple(all(step == 1 or step * spec.dtype.itemsize % ALIGNMENT == 0 for step in steps) for steps in strides)
    return InputLayout(arg, size, stride, traced, offset, layout, rows)


def _dense_strides(size: Sequence[int], order: Sequence[int] | None) -> Ints:
    stride, end = [0] * len(size), 1
    for dim in reversed(order or range(len(size))):
        stride[dim], end = end, end * max(size[dim], 1)
    return tuple(stride)


def must_be_copied(real: InputLayout, call: Call) -> bool:
    """Whether a reader would mind that the tensor starts within its storage: `as_strided` counts from the start."""
    if not real.offset:
        return False
    node = input_at(call.pruned.graph, real.arg)
    for reader, _, _ in reads_of(node, None, {}):
        takes_any_address = reader.op == "output" or operators.fuses(reader) or operators.is_matmul(reader)
        if operators.reads_storage(reader) or not (real.aligned or takes_any_address):
            return True
    return not real.aligned and spec(node).dtype.is_complex


def is_better_copied(args: BackwardArgs, real: InputLayout, call: Call) -> bool:
    """The default rule. A copy shares the dense variant, so it wins unless reading in place saves work."""
    if real.arg not in args.tangents:
        return False
    node, sizes = input_at(call.pruned.graph, real.arg), args.symbols.bind(call.symbols)
    if spec(node).dtype.is_complex or not all(
        operators.fuses(reader) or takes_strides(reader, seen) for reader, _, seen in reads_of(node, real.stride, sizes)
    ):
        return True  # Some reader needs it in memory as traced. One copy before the call then serves them all.
    if args.specs[real.arg].device.type == "cpu" or real.layout is None:
        return False
    return _moves_more_bytes(node, real.layout) or _loses_an_aligned_matmul(node, real, sizes)


def _loses_an_aligned_matmul(node: Node, real: InputLayout, sizes: Bindings) -> bool:
    """cuBLAS has its fast kernels only for matrices whose rows all start at a multiple of 16 bytes."""

    def alignment(view: torch.Tensor, start: int) -> int:
        steps = [step for n, step in zip(view.shape, view.stride()) if n > 1 and step != 1]
        return math.gcd(ALIGNMENT, start, *(n * spec(node).dtype.itemsize for n in (view.storage_offset(), *steps)))

    return any(
        alignment(in_place.seen, real.offset) < alignment(copy.seen, 0)
        for in_place, copy in zip(reads_of(node, real.stride, sizes), reads_of(node, real.traced_stride, sizes))
        if operators.is_matmul(in_place.reader) and in_place.seen is not None and copy.seen is not None
    )


def _moves_more_bytes(node: Node, layout: Layout) -> bool:
    """Whether Triton kernels that read the tangent in place would move more than a copy and the dense variant do."""
    if not layout.order:
        return False
    has_gaps = layout.steps[0] != PACKED
    if has_gaps and len(list(reads_of(node, None, {}))) > 1:
        return True  # Each kernel that reads it fetches the gaps between its elements too.
    traced = spec(node)
    order = [dim for dim in traced.dense_order() or range(len(traced.size)) if dim in layout.order]
    # Inductor fuses a reduction with the users of its result only if they all walk memory in one order.
    return (has_gaps or order[-1] != layout.order[0]) and _meets_its_own_reduction(node)


def _meets_its_own_reduction(tangent: Node) -> bool:
    """As in the backward of a norm or a softmax. The sum for a bias's gradient never meets the tangent again."""
    whole, reduced = {tangent}, set[Node]()
    for node in sorted(fused_with(tangent)):
        from_whole, from_reduced = (not group.isdisjoint(node.all_input_nodes) for group in (whole, reduced))
        if from_whole and from_reduced:
            return True
        (reduced if from_reduced or operators.reduces(node) else whole).add(node)
    return False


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
    for like in sorted(specs.values(), key=_extent, reverse=True):
        if (like.dtype, like.device) not in buffers:
            fill = 0.5 if like.differentiable else 0
            buffers[like.dtype, like.device] = torch.full((_extent(like),), fill, dtype=like.dtype, device=like.device)
    return {arg: buffers[s.dtype, s.device].as_strided(s.size, s.stride, s.offset) for arg, s in specs.items()}


def _extent(like: TensorSpec) -> int:
    return like.offset + 1 + sum((n - 1) * step for n, step in zip(like.size, like.stride)) if all(like.size) else 1
