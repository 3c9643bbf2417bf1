"""Notices that PyTorch's private APIs have moved, before they can give a wrong gradient.

Every process imports those APIs and questions the autograd engine, which takes a millisecond. A whole small region is
also trained and compared with eager on a version that lazybwd is not tested on, or once a compile has gone wrong.
"""

import math
import warnings

import torch

from lazybwd._torch.dynamo import stock
from lazybwd.core.failures import Failure
from lazybwd.core.options import Options
from lazybwd.core.records import FallbackWarning, RegionRecord, unregister
from lazybwd.core.values import AutogradNode, Gradient


class SelfCheck:
    def __init__(self) -> None:
        self.failure: str | None = None
        """Once it is set, stock compiles every region."""
        self._done: set[bool] = set()
        """The values of `thorough` that the check has run with."""

    def passes(self, *, thorough: bool = False) -> bool:
        thorough = thorough or not stock.is_tested()
        if self.failure is None and thorough not in self._done:
            try:
                _run(thorough)
            except Exception as error:
                self.failure = f"PyTorch's private APIs have changed ({Failure(error)}); {stock.describe_support()}"
                warnings.warn(f"Stock Inductor runs, because {self.failure}.", FallbackWarning, stacklevel=2)
            self._done.add(thorough)
        return self.failure is None

    def diagnose(self) -> str | None:
        return None if self.passes(thorough=True) else self.failure


def _run(thorough: bool) -> None:
    import lazybwd.frontend.compile_graph  # noqa: F401  It imports every private API.
    from lazybwd._torch.eager import thread_state

    with thread_state.put_aside():
        _question_the_engine()
        if thorough:
            _train_a_region()


def _expect(what: str, holds: bool) -> None:
    if not holds:
        raise RuntimeError(f"the self-check of {what} failed")


def _leaf(*size: int) -> torch.Tensor:
    values = torch.arange(1, 1 + math.prod(size), dtype=torch.float64, device="cpu")
    return values.sin().view(size).requires_grad_()


def _question_the_engine() -> None:
    from lazybwd._torch.eager import engine

    answers = []

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx: AutogradNode, first: torch.Tensor, _: int, second: torch.Tensor) -> torch.Tensor:
            ctx.save_for_backward(second)
            return first + second

        @staticmethod
        def backward(ctx: AutogradNode, tangent: torch.Tensor) -> tuple[Gradient, ...]:
            _expect("saved tensors", torch.equal(engine.unpack_unchecked(ctx)[0], ctx.saved_tensors[0]))
            wanted = engine.needed_grads(ctx.next_functions, [(0, 0), (1, 2)])
            answers.append((wanted, engine.all_grads_are_needed(), engine.graph_is_retained()))
            return tangent, None, tangent

    first, second = _leaf(1), _leaf(1)
    result = Probe.apply(first, 0, second)
    torch.autograd.grad(result, second, retain_graph=True)
    result.backward(inputs=[first])
    _expect("the autograd engine", answers == [(0b100, False, True), (0b001, False, False)])


class _AllowsNoFallback(RegionRecord):
    def fall_back(self, reason: str) -> None:
        _expect(f"a region, where {reason},", False)


def _train_a_region() -> None:
    """The region has a dynamic size, several saved tensors of one shape, an unused output and a transposed tangent."""
    from lazybwd._torch.dynamo.fresh_shapes import FreshShapes
    from lazybwd._torch.dynamo.settings import Settings
    from lazybwd._torch.fx.symbols import new_symbol
    from lazybwd.compiler.region_graph import Captured
    from lazybwd.graph.specs import TensorSpec, module_calling
    from lazybwd.planning.planner import Role
    from lazybwd.region.region import compile_region

    def two_outputs(rows: int, x: torch.Tensor, y: torch.Tensor, z: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return z.sqrt(), (x.exp() * y).view(rows * 3).view(rows, 3).sin()

    inputs, tangent = [_leaf(2, 3), _leaf(3, 3)[1:].detach().clone().requires_grad_(), _leaf(2, 3)], _leaf(3, 2).t()
    settings, shapes, record = Settings(False, None, {}), FreshShapes([2]), _AllowsNoFallback("self-check", "")
    rows = new_symbol("rows")
    spec = TensorSpec((rows, 3), (3, 1), 0, torch.float64, torch.device("cpu"))
    examples = [*shapes.symints, *(shapes.example(spec, {rows: shapes.symints[0]}).requires_grad_() for _ in inputs)]
    try:
        with settings.compiling(shapes, "self_check"):
            module, names = module_calling(two_outputs, 4, 2), ["rows", "x", "y", "z"]
            region, _ = compile_region(Captured(module, examples, names, settings, Options(), record), Role.REGION)
        got, want = (
            torch.autograd.grad(run(2, *inputs)[1], inputs, tangent.detach(), allow_unused=True)
            for run in (region, two_outputs)
        )
    finally:
        unregister(record)
    _expect("a region", got[2] is None and all(map(torch.allclose, got[:2], want[:2])))
