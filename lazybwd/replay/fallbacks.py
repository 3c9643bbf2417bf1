"""What the saved tensors can still give when a backward cannot be replayed, and the error when they cannot."""

import functools
from collections.abc import Callable
from typing import NoReturn

import torch

from lazybwd._torch.eager import engine, subclasses
from lazybwd.core.signature import Scope
from lazybwd.core.values import AutogradNode, Gradient, Gradients, Tangents, Value
from lazybwd.forward import backward
from lazybwd.replay.kept_inputs import CannotReplay, Forward


def as_traced(ctx: AutogradNode, forward: Forward, scope: Scope, tangents: Tangents, cause: CannotReplay) -> Gradients:
    """Brings the autocast state and the tangents to what the plan was traced for, as stock does."""
    plan, types = forward.dispatcher.plan, dict(scope.tangent_types)
    batch = next((type_ for type_ in types.values() if isinstance(type_, subclasses.Batched) and type_.plain), None)
    traced = scope._replace(autocast=plan.serves.autocast, tangent_types=())
    if not forward.can_serve(traced):
        raise _refusal(forward, scope, cause) from None
    for slot in () if batch else types:
        coerced = subclasses.coerce(tangents[slot], plan.traced.tangents[slot])
        if coerced is None or subclasses.tangent_type(subclasses.simplify(coerced)) != plan.args.tangent_types[slot]:
            raise _refusal(forward, scope, cause) from None
        tangents[slot] = subclasses.simplify(coerced)
    record = forward.region.record
    if scope.autocast != traced.autocast:
        precision = "its traced precision" if traced.autocast else "full precision"
        record.fall_back(f"a backward under another autocast state runs at {precision}, because {cause}")
    if types:
        how = "a vmapped backward goes row by row" if batch else "a tangent is converted to its output's type"
        record.fall_back(f"{how}, because {cause}")
    if not batch:
        return backward.from_saved(ctx, forward, traced, tangents)
    rows = [
        backward.from_saved(ctx, forward, traced, [t if t is None else t[row] for t in tangents], retain=True)
        for row in range(batch.size)
    ]
    forward.release_unread(ctx, scope)
    return [None if gradients[0] is None else torch.stack(gradients) for gradients in zip(*rows)]


def only_first_order(
    ctx: AutogradNode, forward: Forward, scope: Scope, tangents: Tangents, cause: CannotReplay
) -> Gradients:
    """As in stock, the first derivative is right, and differentiating it is an error."""
    error, info = _refusal(forward, scope, cause), forward.region.info
    if not forward.can_serve(scope):
        raise error from None
    # The engine runs the node that raises only if it leads to whatever is being differentiated, so it takes the inputs.
    inputs: list[Value] = []
    for edge, index in info.edges:
        tensor = None if index in info.mutated else forward.inputs.alive(index)
        inputs += engine.leaves_behind(forward.next_functions(ctx)[edge][0]) if tensor is None else [tensor]
    run = functools.partial(backward.from_saved, ctx, forward, scope, tangents)
    gradients = _NotDifferentiable.apply(str(error), run, *inputs, *tangents)
    forward.region.record.fall_back(f"a backward with create_graph=True cannot be differentiated, because {cause}")
    return gradients


class _NotDifferentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradNode, message: str, run: Callable[[], Gradients], *_: Value) -> Value:
        ctx.message = message
        return tuple(run())

    @staticmethod
    def backward(ctx: AutogradNode, *_: Gradient) -> NoReturn:
        raise RuntimeError(ctx.message)


def _refusal(forward: Forward, scope: Scope, cause: CannotReplay) -> RuntimeError:
    if torch.is_grad_enabled():
        need = "has create_graph=True"
    elif forward.finished_backwards:
        need = "goes through the graph a second time without retain_graph=True"
    else:
        need = f"is for {scope.describe(forward.region.info.full_scope)}, which its forward did not save for"
    record = forward.region.record
    return RuntimeError(
        f"lazybwd must replay {record.title}, since this backward {need}. It cannot, because {cause}.{cause.way_out}"
    )
