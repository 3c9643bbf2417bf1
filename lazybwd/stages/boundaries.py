"""Chooses where each stage of a plan's backward begins."""

import bisect
import enum
import itertools
from collections.abc import Sequence

from torch.fx import Node

from lazybwd._torch.fx.symbols import symbols_in
from lazybwd.compiler.plan import Plan
from lazybwd.core.signature import Staging
from lazybwd.core.values import ALL
from lazybwd.graph import operators
from lazybwd.graph.specs import ScalarSpec, SpecGraph, TensorSpec, spec
from lazybwd.stages.staged import is_repeated, is_tuple, values_read

SMALLEST_STAGE, STAGE_SHARE = 256 * 1024, 1 / 16
"""A stage is filled with gradients or with saved tensors up to this size, or up to this share of them all."""
_SLACK = 1.1
"""A stage may hold this much more than its share, so that a bias stays with its weight."""
_NEARLY_FULL = 0.6
"""A stage may end once it has this share of what it could take, wherever the least has to be carried on."""


class HooksOn(enum.IntFlag):
    """What the user has put hooks on, and so what a stage should hold little of."""

    PARAMETERS = enum.auto()
    SAVED_TENSORS = enum.auto()


def choose(plan: Plan, hooks_on: HooksOn) -> Staging | str:
    """The staging, or the reason why there is none."""
    if not plan.has_backward:
        return "its backward cannot be traced as a whole"
    if not plan.traced.flat or plan.traced.gradients or plan.scope.tangent_types:
        return "it has tensor subclasses, effects, or inputs that it changes and that share memory"
    if plan.settings.cudagraphs:
        return "it runs as a CUDA graph, whose memory is fixed"
    backward = plan.pruned(ALL, ALL).graph
    if backward.has_effects or any(operators.must_run(node, backward.attributes) for node in backward.graph.nodes):
        return "its backward has collectives, mutations or other effects"
    if not all(_has_known_sizes(plan, node) for node in backward.graph.nodes):
        return "it has sizes that depend on data"
    has_ops = any(map(_is_op, backward.graph.nodes))
    staging = _Schedule(plan, backward).staging(hooks_on) if has_ops else None
    return staging if staging and staging.starts else "it is too small to gain"


def _has_known_sizes(plan: Plan, node: Node) -> bool:
    if isinstance(spec(node), ScalarSpec):
        return node.op == "placeholder" or symbols_in([spec(node).expr]) <= set(plan.args.symbols.symbols)
    return not isinstance(spec(node), TensorSpec) or plan.args.symbols.knows(spec(node))


def _is_op(node: Node) -> bool:
    return node.op == "call_function" and "position" in node.meta and not is_repeated(node)


class _Schedule:
    """The backward's ops, which are its nodes that compute something, by their indices. A stage is a run of ops."""

    def __init__(self, plan: Plan, backward: SpecGraph) -> None:
        self._plan, self._hints, reads = plan, plan.traced.uncompiled.size_hints, values_read(backward.graph)
        self._ops = list(filter(_is_op, backward.graph.nodes))
        op_of, last = {node: op for op, node in enumerate(self._ops)}, len(self._ops) - 1
        self._first_read: dict[Node, int] = {}
        self._last_read: dict[Node, int] = {}
        for op, node in enumerate(self._ops):
            for value in reads[node]:
                self._first_read.setdefault(value, op)
                self._last_read[value] = op
        self._saved = [node for node in backward.inputs if node.meta["arg"] in plan.args.saved]
        weights_read: dict[int | None, int] = {}
        for node in self._saved:
            index = plan.inputs_by_arg.get(node.meta["arg"])
            read = last if node in reads[backward.graph.output_node()] else self._last_read.get(node, 0)
            weights_read[index] = max(read, weights_read.get(index, 0))

        self._gradients = {index: node for index, node in enumerate(backward.outputs) if isinstance(node, Node)}
        self._handed_over: dict[int, int] = {}
        """For each gradient, the op after which it can leave. That of an input which is no leaf waits for the end."""
        behind = {i: reads[node] if is_repeated(node) else {node} for i, node in self._gradients.items()}
        made = {index: max((op_of.get(node, 0) for node in nodes), default=0) for index, nodes in behind.items()}
        operator = {index: self._ops[op].meta.get("seq_nr", -1 - index) for index, op in made.items()}
        finished: dict[int, int] = {}  # As in eager, the gradients of one operator leave together.
        for index in made.keys() & plan.leaves:
            finished[operator[index]] = max(made[index], finished.get(operator[index], 0))
        for index, nodes in behind.items():
            op = max(finished[operator[index]], weights_read.get(index, 0)) if index in plan.leaves else last
            self._handed_over[index] = op
            self._last_read |= {node: max(op, self._last_read.get(node, 0)) for node in nodes}

    def _size(self, node: Node) -> int:
        return spec(node).nbytes(self._hints) if isinstance(spec(node), TensorSpec) else 0

    def _fill(self, sizes: Sequence[tuple[int, int]]) -> list[float]:
        """How many stages are filled before each op, by these sizes at their ops."""
        room = _SLACK * max(SMALLEST_STAGE, STAGE_SHARE * sum(size for _, size in sizes), 1)
        added = [0.0] * (len(self._ops) + 1)
        for op, size in sizes:
            added[op] += size / room
        return [0.0, *itertools.accumulate(added)]

    def _carried(self) -> list[int]:
        """For each op, the bytes carried into a stage that starts there. A value that would be fused counts twice."""
        changes = [0] * (len(self._ops) + 1)
        for op, node in enumerate(self._ops):
            size = 1 << 60 if is_tuple(node) else self._size(node) * (1 + operators.fuses(node))
            changes[op + 1] += size
            changes[self._last_read.get(node, op) + 1] -= size
        return list(itertools.accumulate(changes))

    def _starts(self, hooks_on: HooksOn) -> list[int]:
        fills = []
        if hooks_on & HooksOn.PARAMETERS:
            leaves = self._gradients.keys() & self._plan.leaves
            fills.append(self._fill([(self._handed_over[i], self._size(self._gradients[i])) for i in leaves]))
        if hooks_on & HooksOn.SAVED_TENSORS:
            fills.append(self._fill([(self._first_read.get(node, 0), self._size(node)) for node in self._saved]))
        carried, starts = self._carried(), [0]

        def load(end: int) -> float:
            return max(fill[end] - fill[starts[-1]] for fill in fills)

        op, largest = 0, 0.0
        while op < len(self._ops):
            # One op may overfill a stage by itself, which still leaves room for a bias.
            if load(op) > _SLACK - 1 and load(op + 1) > max(1, _SLACK * largest):
                ends = [end for end in range(op, starts[-1], -1) if load(end) >= _NEARLY_FULL * load(op)]
                starts.append(min(ends, key=carried.__getitem__))
                op, largest = starts[-1], 0
            else:
                op, largest = op + 1, max(largest, load(op + 1) - load(op))
        return starts[1:]

    def staging(self, hooks_on: HooksOn) -> Staging:
        starts = self._starts(hooks_on)
        rank = {index: rank for rank, index in enumerate(self._plan.traced.uncompiled.gradient_order)}
        gradients: list[list[int]] = [[] for _ in range(len(starts) + 1)]
        for index in sorted(self._gradients, key=lambda index: rank.get(index, len(rank))):
            gradients[bisect.bisect_right(starts, self._handed_over[index])].append(index)
        return Staging(tuple(self._ops[op].meta["position"] for op in starts), tuple(map(tuple, gradients)))
