"""Makes an output that is a view of another view a view of that one again, so that its gradient passes through it.

AOTAutograd takes both from their base.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from lazybwd._torch.dynamo import output_views
from lazybwd._torch.eager import engine, hooks, subclasses
from lazybwd.core.signature import ALL
from lazybwd.runtime.output_watchers import Feeder


class NestedViews:
    def __init__(self, module: GraphModule) -> None:
        self._parents = output_views.parents(module)

    def __bool__(self) -> bool:
        return bool(self._parents)

    def linked(self, outputs: dict[int, Any]) -> dict[int, Any]:
        """Some of the outputs, by their positions."""
        outputs = dict(outputs)
        for index, (parent, is_same) in self._parents.items():
            if index in outputs and parent in outputs:
                outputs[index] = outputs[parent] if is_same else _as_a_view_of(outputs[parent], outputs[index])
        return outputs

    def run(self, region: Callable[..., Sequence[Any]], *inputs: Any) -> list[Any]:
        return list(self.linked(dict(enumerate(region(*inputs)))).values())


def _as_a_view_of(parent: torch.Tensor, view: torch.Tensor) -> torch.Tensor:
    is_nested = output_views.is_differentiable_view(view) and output_views.share_a_base(parent, view)
    if not is_nested:
        return view
    is_plain = subclasses.is_plain(parent) and subclasses.is_plain(view) and parent.dtype == view.dtype
    if not is_plain or _may_overlap(parent):
        return _refusing_to_miss(parent, view)
    if hooks.has_output_hooks(view):  # It feeds other outputs, and was linked before they took it.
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


def _refusing_to_miss(parent: torch.Tensor, view: Any) -> torch.Tensor:
    its_hooks, edge = hooks.OutputHooks.of(parent), engine.edge_of(parent)
    watched = Feeder(0, weakref.ref(parent), weakref.ref(its_hooks), edge)

    def check(tangents: Sequence[Any], _held: Any = (its_hooks, parent.grad_fn)) -> None:
        is_asked_for = not engine.all_grads_are_needed() and edge in (engine.requested_edges() or ())
        if any(each is not None for each in tangents) and (is_asked_for or watched.has_watcher(ALL)):
            raise RuntimeError(
                "lazybwd cannot pass the gradient of an output through another that it is a view of, where a hook, "
                "retain_grad() or autograd.grad looks at it. That one is a view with overlapping elements, of another "
                "dtype, or of a subclass. Take the second view outside the compiled code."
            )

    view.grad_fn.register_prehook(check)
    return view
