"""Restores the link between two outputs of which one is a view of the other, its parent, which is a view too.

AOTAutograd takes both from their base, so the gradient of the first would not pass through the parent.
"""

import functools
import weakref

import torch
from torch.fx import GraphModule, Node

from lazybwd._torch.dynamo import frame, probe
from lazybwd._torch.eager import engine, hooks, subclasses
from lazybwd.core.values import ALL, Gradients, Run, Value
from lazybwd.output_hooks.hooked_outputs import OutputRef


class NestedViews:
    def __init__(self, module: GraphModule) -> None:
        self._parents = _parents(module)

    def linked(self, outputs: dict[int, Value]) -> dict[int, Value]:
        """`outputs` may be only some of them, by their positions."""
        outputs = dict(outputs)
        for index, (parent, is_same) in self._parents.items():
            if index in outputs and parent in outputs:
                outputs[index] = outputs[parent] if is_same else _as_a_view_of(outputs[parent], outputs[index])
        return outputs

    def around(self, region: Run) -> Run:
        return functools.partial(self._run, region) if self._parents else region

    def _run(self, region: Run, *inputs: Value) -> list[Value]:
        return list(self.linked(dict(enumerate(region(*inputs)))).values())


def _parents(module: GraphModule) -> dict[int, tuple[int, bool]]:
    """For each output that has any, its nearest parent and whether that is the same tensor. Parents come first."""
    examples = (probe.example(node) if isinstance(node, Node) else None for node in frame.outputs_of(module))
    views: dict[int, tuple[Value, torch.Tensor]] = {
        index: (view, base) for index, view in enumerate(examples) if (base := engine.base_of(view)) is not None
    }
    by_edge: dict[tuple[object, int], int] = {}
    for index, (view, _) in views.items():
        by_edge.setdefault(engine.gradient_edge(view), index)
    found = []
    for index, (view, base) in views.items():
        edge, path = engine.gradient_edge(view), list[int]()
        while edge[0] not in (None, base.grad_fn) and len(edge[0].next_functions) == 1:
            path += [by_edge[edge]] if by_edge.get(edge, index) != index else []
            edge = edge[0].next_functions[0]
        if path:
            parent, _ = views[path[0]]
            found.append((len(path), index, (path[0], parent is view)))
    return {index: parent for _, index, parent in sorted(found)}


def _as_a_view_of(parent: torch.Tensor, view: torch.Tensor) -> torch.Tensor:
    if (base := engine.base_of(view)) is None or base is not engine.base_of(parent):
        return view
    is_plain = subclasses.is_plain(parent) and subclasses.is_plain(view) and parent.dtype == view.dtype
    if not is_plain or _may_overlap(parent):
        return _refusing_to_miss(parent, view)
    if hooks.has_output_hooks(view):  # The view feeds other outputs, and was linked before they took it.
        return view
    with torch.enable_grad():  # The graph may have ended with grad mode off.
        return parent.as_strided(view.shape, view.stride(), view.storage_offset())


def _may_overlap(tensor: torch.Tensor) -> bool:
    """An address would then not tell which of its elements a view has taken."""
    end = 0
    for step, size in sorted(zip(tensor.stride(), tensor.shape)):
        if size > 1 and step <= end:
            return True
        end += (size - 1) * step
    return False


def _refusing_to_miss(parent: torch.Tensor, view: Value) -> torch.Tensor:
    its_hooks, edge = hooks.OutputHooks.of(parent), engine.edge_of(parent)
    output = OutputRef(0, weakref.ref(parent), weakref.ref(its_hooks), edge)

    def check(tangents: Gradients, _held: object = (its_hooks, parent.grad_fn)) -> None:
        is_asked_for = not engine.all_grads_are_needed() and edge in (engine.requested_edges() or ())
        if any(tangent is not None for tangent in tangents) and (is_asked_for or output.is_hooked(ALL)):
            raise RuntimeError(
                "lazybwd cannot pass the gradient of an output through another that it is a view of, where a hook, "
                "retain_grad() or autograd.grad looks at it. That one is a view with overlapping elements, of another "
                "dtype, or of a subclass. Take the second view outside the compiled code."
            )

    view.grad_fn.register_prehook(check)
    return view
