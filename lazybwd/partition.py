"""Region + scope -> plan: one joint graph for just those outputs and gradients, and its own min-cut."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from lazybwd._torch import aot, dynamo, operators, subclasses
from lazybwd._torch.graphs import spec
from lazybwd._torch.joint import UntraceableBackward
from lazybwd._torch.settings import Settings
from lazybwd._torch.shapes import TensorSpec
from lazybwd._torch.traced import Traced
from lazybwd.plan import Plan
from lazybwd.policy import WORTH_BYTES, WORTH_SHARE
from lazybwd.signature import NOTHING, Scope
from lazybwd.source import CannotTrace, Source

Adopt = Callable[[Plan], Callable[[list[Any]], Any]]
"""Given a new plan, returns what puts its forward behind an autograd node."""


def first_plan(
    source: Source, module: GraphModule, examples: Sequence[Any], settings: Settings, adopt: Adopt
) -> tuple[Callable[..., Any], Plan | None]:
    """The compiled forward, and its plan unless the region needs no backward."""
    try:
        return _compile(module, examples, settings, Scope(), adopt, {})
    except UntraceableBackward:
        # Some output has no derivative. Which ones are needed, the first backward will say.
        return _compile(dynamo.copy_for_later(source.module), examples, settings, NOTHING, adopt, {})


def later_plan(
    source: Source, scope: Scope, inputs: Sequence[Any], tangents: Sequence[Any], settings: Settings, adopt: Adopt
) -> Plan:
    """`tangents` are only read where `scope.kinds` names a subclass."""
    if any(not subclasses.is_traceable(kind) for _, kind in scope.kinds):
        raise CannotTrace("a tangent is of a kind that PyTorch cannot trace")
    shapes, _, examples = source.examples(inputs)
    unusual = [slot for slot, kind in scope.kinds if not isinstance(kind, subclasses.Batched)]
    with settings.compiling(shapes, "plan"), settings.as_in_the_forward():
        fakes = {slot: shapes.example_like(tangents[slot]) for slot in unusual}
        _, plan = _compile(dynamo.copy_for_later(source.module), examples, settings, scope, adopt, fakes)
    if plan is None:
        raise CannotTrace("traced again, it needs no backward")
    plan.accepts = source.check(shapes)
    return plan


def _compile(
    module: GraphModule,
    examples: Sequence[Any],
    settings: Settings,
    scope: Scope,
    adopt: Adopt,
    tangents: dict[int, torch.Tensor],
) -> tuple[Callable[..., Any], Plan | None]:
    start, plans = time.perf_counter(), []

    def make_plan(traced: Traced) -> Callable[[list[Any]], Any]:
        plans.append(Plan(scope, traced, settings))
        return adopt(plans[-1])

    forward = dynamo.unwrap_disabled(aot.compile_forward(module, examples, settings, scope, make_plan, tangents))
    if not plans:
        return forward, None
    plans[-1].forward, plans[-1].record.compile_seconds = forward, time.perf_counter() - start
    return forward, plans[-1]


def is_worth_a_plan(current: Plan, scope: Scope, input_bytes: dict[int, int]) -> bool:
    """Whether a plan for `scope` would clearly save less than `current`, which serves it.

    That speeds the forward too, which no longer writes those bytes. `input_bytes` has the inputs that it must keep.
    """
    everything = _bytes_needed(current, current.scope)
    already_kept = {current.input_aliased_by(position) for position in range(current.num_saved)}
    newly_kept = sum(size for index, size in input_bytes.items() if index not in already_kept)
    gain = everything - _bytes_needed(current, scope) - (newly_kept if current.scope == Scope() else 0)
    return gain >= max(WORTH_BYTES, WORTH_SHARE * everything)


def _bytes_needed(plan: Plan, scope: Scope) -> int:
    """Estimates the min-cut: each piece of recomputation costs its inputs or its results, whichever are smaller."""
    backward = plan.pruned(scope.used, scope.wanted).graph
    sizes = plan.symbols.bind(plan.first_symbols)
    follows_a_tangent: set[Node] = set()
    pieces: dict[Node, list[Node]] = {}
    for node in backward.graph.nodes:
        source = node.meta.get("source") if node.op == "placeholder" else None
        if (source or 0) >= plan.num_saved or not follows_a_tangent.isdisjoint(node.all_input_nodes):
            follows_a_tangent.add(node)
        elif source is None:
            if any(each in pieces for each in node.all_input_nodes):
                _join(pieces, node)
        elif plan.input_aliased_by(source) is None:
            _join(pieces, node)

    def size(node: Node) -> int:
        return spec(node).nbytes(sizes) if isinstance(spec(node), TensorSpec) else 0

    def result(node: Node) -> Node:
        while operators.is_view(node):
            node = node.args[0]  # type: ignore[assignment]
        return node

    total = 0
    for piece in {id(piece): piece for piece in pieces.values()}.values():
        results = {result(node) for node in piece if not follows_a_tangent.isdisjoint(node.users)}
        total += min(sum(size(node) for node in piece if node.op == "placeholder"), sum(map(size, results)))
    return total


def _join(pieces: dict[Node, list[Node]], node: Node) -> None:
    joined = {id(pieces[each]): pieces[each] for each in node.all_input_nodes if each in pieces}
    largest, *others = sorted([[node], *joined.values()], key=len, reverse=True)
    for other in others:
        largest += other
        pieces.update(dict.fromkeys(other, largest))
    pieces[node] = largest
