"""The shortcut of a reduction in eager. It leaves its work with the heads, whose own nodes return their gradients.

A reduction's node gives the logits no gradient. The engine still goes on through their history, and so reaches a head's
node only after every reduction of its logits. All that those have left is then done in one pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from lazybwd._torch.dynamo import frame
from lazybwd._torch.eager import engine, thread_state
from lazybwd.core.values import AutogradNode, Gradient, Gradients
from lazybwd.logits.reducing.job import Job, Matmul, Totals, in_chunks, tangent_at


class Early(NamedTuple):
    """The gradients of a sum, which its forward has computed."""

    totals: Sequence[Totals | None]
    of_operands: Sequence[Tensor]
    unit: Tensor | float
    """The factor that brings them to the size for a tangent of one."""


class Owing(NamedTuple):
    """What a reduction holds for its backward."""

    job: Job
    weights: Tensor | None
    """For each place, the factor by which its result went into the node's."""
    is_spoiled: Tensor
    """For each place, whether it is not finite. It is then taken whatever its tangent is, so that its NaN spreads."""
    early: Early | None


class _Claim(NamedTuple):
    job: Job
    places: Tensor
    tangent: Tensor


@dataclass
class _Debt:
    """What one backward has yet to give one head."""

    claims: list[_Claim] = field(default_factory=list)
    totals: Totals | None = None
    ready: list[Gradients] = field(default_factory=list)

    def totals_for(self, matmul: Matmul, node: AutogradNode) -> Totals:
        self.totals = self.totals or Totals(matmul, wanted_by(node))
        return self.totals


def wanted_by(node: AutogradNode) -> list[bool]:
    """For a head's node: which of its factors this backward needs a gradient for."""
    return [edge is not None and engine.will_reach(edge) for edge, _ in node.next_functions]


def _debt_to(matmul: Matmul) -> _Debt:
    return engine.backward_memo().setdefault(matmul.forward.key, _Debt())


class Reduced(torch.autograd.Function):
    """Its inputs are the trained operands, and then the logits."""

    @staticmethod
    def forward(ctx: AutogradNode, start: tuple[Tensor, Owing], *inputs: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        result, ctx.owing = start
        ctx.inputs = len(inputs)
        return result

    @staticmethod
    @frame.untraced
    def backward(ctx: AutogradNode, tangent: Gradient) -> tuple[Gradient, ...]:
        owing, is_retained = ctx.owing, engine.graph_is_retained()
        ctx.owing = owing if is_retained else None
        if tangent is None:
            return (None,) * (1 + ctx.inputs)
        if owing is None:
            raise RuntimeError("Trying to backward through the graph a second time. Specify retain_graph=True.")
        with thread_state.autocast_off():
            found = _scaled(owing, tangent, is_retained) if owing.early else _claimed(owing, tangent)
        return None, *found, *[None] * (ctx.inputs - len(found))


def _scaled(owing: Owing, tangent: Tensor, is_retained: bool) -> Sequence[Tensor]:
    assert owing.early
    factor = tangent * owing.early.unit

    def scale(gradient: Gradient) -> Gradient:
        return None if gradient is None else gradient * factor if is_retained else gradient.mul_(factor)

    for matmul, totals in zip(owing.job.matmuls, owing.early.totals):
        if totals:
            _debt_to(matmul).ready.append(list(map(scale, totals.gradients)))
    return [gradient * factor for gradient in owing.early.of_operands]


def _claimed(owing: Owing, tangent: Tensor) -> Sequence[Tensor]:
    """Work that involves more than one head is done at once, since a head's node knows only its own."""
    job, weights = owing.job, owing.weights
    if weights is not None:  # An ignored row's gradient is zero, even for an infinite tangent.
        tangent = torch.where(weights != 0, tangent * weights, 0)
    tangent = tangent.expand(job.places, job.program.picked)
    places = ((tangent != 0).any(1) | owing.is_spoiled).nonzero()[:, 0]
    nodes = [
        product.history if product.history and any(wanted_by(product.history)) else None for product in job.products
    ]
    if len(nodes) == 1 and not job.trained:
        if nodes[0]:
            _debt_to(job.matmuls[0]).claims.append(_Claim(job, places, tangent))
        return ()
    totals = [node and _debt_to(matmul).totals_for(matmul, node) for matmul, node in zip(job.matmuls, nodes)]
    return job.run(places, tangent, totals).gradients


def is_owed(key: object) -> bool:
    return key in engine.backward_memo()


def collect(key: object, node: AutogradNode) -> Gradients:
    """All that the reductions of this backward owe the head's hidden state, weight and bias."""
    debt: _Debt = engine.backward_memo().pop(key)
    if claims := debt.claims:
        totals = debt.totals_for(claims[0].job.matmuls[0], node)
        with thread_state.autocast_off():
            if len(claims) == 1:
                claims[0].job.run(claims[0].places, claims[0].tangent, [totals])
            else:
                _in_one_pass(claims, totals)
    parts: list[Gradients] = [*debt.ready, debt.totals.gradients] if debt.totals else debt.ready
    first, *others = parts
    for other in others:
        first = [None if part is None or more is None else part.add_(more) for part, more in zip(first, other)]
    return first


def _in_one_pass(claims: Sequence[_Claim], totals: Totals) -> None:
    """Each claim works on a copy of its own rows of a chunk, and their gradients are summed before the matmuls."""
    matmul, size = claims[0].job.matmuls[0], claims[0].job.rows_per_chunk(True, more_at_once=2)
    sorted_rows = [claim.job.rows[0][claim.places].sort() for claim in claims]
    every = torch.cat([rows for rows, _ in sorted_rows]).unique()
    parts = [own for own, _ in in_chunks(every, size)]
    if not parts:
        return
    firsts = torch.stack([part[0] for part in parts])
    starts = [[*torch.searchsorted(rows, firsts).tolist(), len(rows)] for rows, _ in sorted_rows]
    held = max(2, len(parts[0]))
    memory, copies, sums = (matmul.new_chunk(held) for _ in range(3))
    matmul.note(len(every), 3 * held, totals)
    for number, part in enumerate(parts):
        logits, gradient = matmul.fill(memory, part), sums[: len(part)].zero_()
        for (job, places, tangent), (_, order), its_starts in zip(claims, sorted_rows, starts):
            for own, read in in_chunks(places[order[its_starts[number] : its_starts[number + 1]]], held):
                rows = torch.searchsorted(part, job.rows[0][read])
                copy, (by_row, shared) = torch.index_select(logits, 0, rows, out=copies[: len(read)]), job.inputs(read)
                job.kernel(len(read), True)([copy, *by_row], shared, tangent_at(tangent, own, read))
                gradient.index_add_(0, rows[: len(own)], copy[: len(own)])
        totals.add(matmul, gradient, part)
