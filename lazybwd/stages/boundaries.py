"""Chooses where each stage of a plan's backward begins."""

import bisect
import enum
import itertools
from collections.abc import Sequence

from torch.fx import Node

from lazybwd._torch.fx.symbols import symbols_in
from lazybwd.compiler.plan import Plan
from lazybwd.core.signature import ALL, Staging
from lazybwd.graph import operators
from lazybwd.graph.spec_graph import SpecGraph, spec
from lazybwd.graph.specs import ScalarSpec, TensorSpec
from lazybwd.stages import pieces

SMALLEST_STAGE = 256 * 1024
"""A stage is filled with gradients or with saved tensors up to this size, or up to `STAGE_SHARE` of them all."""

STAGE_SHARE = 1 / 16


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
    has_steps = any(map(_is_step, backward.graph.nodes))
    staging = _Walk(plan, backward).staging(hooks_on) if has_steps else None
    return staging if staging and staging.starts else "it is too small to gain"


def _has_known_sizes(plan: Plan, node: Node) -> bool:
    if isinstance(spec(node), ScalarSpec):
        return node.op == "placeholder" or symbols_in([spec(node).expr]) <= set(plan.args.symbols.symbols)
    return not isinstance(spec(node), TensorSpec) or plan.args.symbols.knows(spec(node))


def _is_step(node: Node) -> bool:
    return node.op == "call_function" and "position" in node.meta and not pieces.is_repeated(node)


class _Walk:
    """A step is one node that computes something. A stage is a run of steps."""

    def __init__(self, plan: Plan, backward: SpecGraph) -> None:
        self._plan, self._hints, sources = plan, plan.traced.uncompiled.size_hints, pieces.sources(backward.graph)
        self._steps = list(filter(_is_step, backward.graph.nodes))
        step_of, last = {node: step for step, node in enumerate(self._steps)}, len(self._steps) - 1
        self._first_read: dict[Node, int] = {}
        self._last_read: dict[Node, int] = {}
        for step, node in enumerate(self._steps):
            for source in sources[node]:
                self._first_read.setdefault(source, step)
                self._last_read[source] = step
        self._saved = [node for node in backward.inputs if node.meta["arg"] in plan.args.saved]
        weights_read: dict[int | None, int] = {}
        for node in self._saved:
            index = plan.inputs_by_arg.get(node.meta["arg"])
            read = last if node in sources[backward.graph.output_node()] else self._last_read.get(node, 0)
            weights_read[index] = max(read, weights_read.get(index, 0))

        self._gradients = {index: node for index, node in enumerate(backward.outputs) if isinstance(node, Node)}
        self._handed_over: dict[int, int] = {}
        """For each gradient, the step after which it can leave. A computed input's waits for the end."""
        behind = {i: sources[node] if pieces.is_repeated(node) else {node} for i, node in self._gradients.items()}
        made = {index: max((step_of.get(each, 0) for each in nodes), default=0) for index, nodes in behind.items()}
        operator = {index: self._steps[step].meta.get("seq_nr", -1 - index) for index, step in made.items()}
        finished: dict[int, int] = {}  # As in eager, the gradients of one operator leave together.
        for index in made.keys() & plan.leaves:
            finished[operator[index]] = max(made[index], finished.get(operator[index], 0))
        for index, nodes in behind.items():
            step = max(finished[operator[index]], weights_read.get(index, 0)) if index in plan.leaves else last
            self._handed_over[index] = step
            self._last_read |= {each: max(step, self._last_read.get(each, 0)) for each in nodes}

    def _size(self, node: Node) -> int:
        return spec(node).nbytes(self._hints) if isinstance(spec(node), TensorSpec) else 0

    def _fill(self, sizes: Sequence[tuple[int, int]]) -> list[float]:
        """How many stages are filled before each step, by these sizes at their steps."""
        room = _SLACK * max(SMALLEST_STAGE, STAGE_SHARE * sum(size for _, size in sizes), 1)
        added = [0.0] * (len(self._steps) + 1)
        for step, size in sizes:
            added[step] += size / room
        return [0.0, *itertools.accumulate(added)]

    def _carried(self) -> list[int]:
        """What a stage that starts at each step would be left. A value that would have been fused counts twice."""
        changes = [0] * (len(self._steps) + 1)
        for step, node in enumerate(self._steps):
            size = 1 << 60 if pieces.is_tuple(node) else self._size(node) * (1 + operators.fuses(node))
            changes[step + 1] += size
            changes[self._last_read.get(node, step) + 1] -= size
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

        step, largest = 0, 0.0
        while step < len(self._steps):
            # One step may overfill a stage by itself, which still leaves room for a bias.
            if load(step) > _SLACK - 1 and load(step + 1) > max(1, _SLACK * largest):
                ends = [end for end in range(step, starts[-1], -1) if load(end) >= _NEARLY_FULL * load(step)]
                starts.append(min(ends, key=carried.__getitem__))
                step, largest = starts[-1], 0
            else:
                step, largest = step + 1, max(largest, load(step + 1) - load(step))
        return starts[1:]

    def staging(self, hooks_on: HooksOn) -> Staging:
        starts = self._starts(hooks_on)
        rank = {index: rank for rank, index in enumerate(self._plan.traced.uncompiled.gradient_order)}
        gradients: list[list[int]] = [[] for _ in range(len(starts) + 1)]
        for index in sorted(self._gradients, key=lambda index: rank.get(index, len(rank))):
            gradients[bisect.bisect_right(starts, self._handed_over[index])].append(index)
        return Staging(tuple(self._steps[step].meta["position"] for step in starts), tuple(map(tuple, gradients)))
