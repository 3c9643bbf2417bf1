"""A new ShapeEnv for something that is compiled after Dynamo has finished.

Dynamo fixes its guards before any backward runs, and its ShapeEnv then drops new ones silently. So everything that is
compiled later gets a fresh ShapeEnv, filled from specs, and checks that ShapeEnv's guards for itself.

Private APIs:
- `ShapeEnv`, `DimDynamic`, `FakeTensorMode`, `LocalSource`, `SYMPY_INTERP`: fresh symbols, fake tensors and guards.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch._dynamo.source import LocalSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv

from lazybwd._torch.fx.symbols import Bindings, evaluate, evaluate_all, symbols_in
from lazybwd.core.values import AutogradNode, Expr, Value
from lazybwd.graph.specs import ScalarSpec, TensorSpec

Guard = Callable[[Sequence[int]], bool]


class FreshShapes:
    """A new ShapeEnv with one symbol for each of `values`, and the guards that compiling in it leaves."""

    def __init__(self, values: Sequence[int]) -> None:
        self._env = ShapeEnv(duck_shape=False)
        self.fake_mode = FakeTensorMode(shape_env=self._env, allow_non_fake_inputs=True)
        self.symints = [self._symint(index, value) for index, value in enumerate(values)]

    def _symint(self, index: int, value: int) -> Value:
        source = LocalSource(f"symbol{index}")
        create = self._env.create_symbol if value >= 0 else self._env.create_unspecified_symbol
        return self._env.create_symintnode(create(value, source, DimDynamic.DYNAMIC), hint=value, source=source)

    def assume(self, facts: Iterable[Expr], bindings: Bindings) -> None:
        """Inductor picks its kernels by these facts. Each becomes a guard, so a wrong fact only costs a compile."""
        for fact in facts:
            if symbols_in([fact]) <= bindings.keys():
                bool(evaluate(fact, bindings))

    def example(self, spec: TensorSpec | ScalarSpec, bindings: Bindings) -> Value:
        if isinstance(spec, ScalarSpec):
            if symbols_in([spec.expr]) <= bindings.keys():
                return evaluate(spec.expr, bindings)
            with self._env.ignore_fresh_unbacked_symbols():
                return getattr(self._env, f"create_unbacked_sym{spec.type.__name__}")()
        size, stride = evaluate_all(spec.size, bindings), evaluate_all(spec.stride, bindings)
        offset = evaluate(spec.offset, bindings)
        # Making the tensor asks whether it is contiguous, which no kernel relies on.
        with self.fake_mode, self._env.suppress_guards(), torch.no_grad():
            if isinstance(offset, int) and offset == 0:
                tensor = torch.empty_strided(size, stride, dtype=spec.dtype, device=spec.device)
            else:
                extent = offset + 1 + sum((n - 1) * step for n, step in zip(size, stride))
                storage = torch.empty(torch.sym_max(extent, 0), dtype=spec.dtype, device=spec.device)
                tensor = storage.as_strided(size, stride, offset).detach()
        return tensor

    def example_like(self, tensor: torch.Tensor) -> torch.Tensor:
        """For a tensor subclass, whose parts no spec describes. Its sizes are static."""
        return self.fake_mode.from_tensor(tensor.detach(), static_shapes=True)

    def empty_like(self, example: torch.Tensor, *, contiguous: bool) -> torch.Tensor:
        """A fake tensor that shares nothing with `example`, which belongs to this ShapeEnv."""
        with self.fake_mode, self._env.suppress_guards(), torch.no_grad():
            if contiguous:
                return example.new_empty(example.shape)
            return example.new_empty_strided(example.shape, example.stride())

    def differentiable(self, example: torch.Tensor, *, leaf: bool) -> torch.Tensor:
        if leaf:
            return example.requires_grad_()
        with self.fake_mode, self._env.suppress_guards(), torch.enable_grad():
            return _Computed.apply(torch.empty(0, requires_grad=True), [example])

    def guard(self) -> Guard:
        """Call this after Inductor has finished, because Inductor adds guards of its own."""
        checks = [f"L['t{i}'] == {s}" for i, s in enumerate(self.symints) if isinstance(s, int)]
        if self.symints:
            checks.append(self._env.produce_guards_expression(self.symints, ignore_static=False) or "True")
        code = compile(" and ".join(checks) or "True", "<lazybwd guard>", "eval")
        names = [f"t{index}" for index in range(len(self.symints))]
        return lambda values: bool(eval(code, SYMPY_INTERP, {"L": dict(zip(names, values))}))


class _Computed(torch.autograd.Function):
    """Gives a tensor a history, and leaves its strides alone."""

    @staticmethod
    def forward(ctx: AutogradNode, _: torch.Tensor, box: list[torch.Tensor]) -> torch.Tensor:
        return box[0].detach()
