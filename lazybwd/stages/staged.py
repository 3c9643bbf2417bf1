"""A variant that runs as several graphs, and one run of it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lazybwd._torch.aot import inductor
from lazybwd._torch.aot.inductor import Boxed
from lazybwd._torch.dynamo.settings import Settings
from lazybwd._torch.fx.symbols import Expr, as_function
from lazybwd.compiler.backward_args import now
from lazybwd.core.restride import restrided
from lazybwd.passes.draft import CompileGraph, Draft
from lazybwd.stages.pieces import Piece, into_pieces


def lower(draft: Draft, compile_graph: CompileGraph, settings: Settings) -> Boxed:
    """Compiles a variant's graph: whole, or one stage at a time if its signature has any."""
    if not draft.signature.staging:
        return compile_graph(draft.backward)
    pieces = into_pieces(draft, draft.signature.staging, pin_strides=settings.inductor)
    with inductor.waiting_once_for_kernels():
        return StagedBackward(pieces, compile_graph, draft.backward.symbols, len(draft.backward.outputs))


class _Stage(NamedTuple):
    run: Boxed
    takes: list[int]
    frees: list[int]
    leaves: list[int]
    strides: Callable[..., Sequence[Sequence[int]]]
    """Those that later stages expect of what it leaves."""
    gradients: list[int]


class StagedBackward:
    def __init__(
        self, pieces: Sequence[Piece], compile_graph: CompileGraph, symbols: Sequence[Expr], outputs: int
    ) -> None:
        self.num_symbols, self.num_outputs, self.stages = len(symbols), outputs, list[_Stage]()
        last_read = {number: stage for stage, piece in enumerate(pieces) for number in piece.takes}
        for stage, piece in enumerate(pieces):
            frees = [number for number in piece.takes if last_read[number] == stage]
            strides = as_function(symbols, [layout.stride for layout in piece.leaves.values()])
            run = compile_graph(piece.graph)
            self.stages.append(_Stage(run, piece.takes, frees, list(piece.leaves), strides, piece.gradients))
        self.reads = frozenset(last_read)

    def __call__(self, values: list[Any]) -> Sequence[Any]:
        """Every stage at once."""
        progress, gradients = Progress(self, values), [None] * self.num_outputs
        for _ in self.stages:
            for index, gradient in progress.run_next().items():
                gradients[index] = gradient
        return gradients


class Progress:
    def __init__(self, backward: StagedBackward, values: list[Any]) -> None:
        """`values` is emptied, so that each is freed after its last use."""
        self._stages, self._symbols = iter(backward.stages), values[: backward.num_symbols]
        self._values = {number: value for number, value in enumerate(values) if number in backward.reads}
        values.clear()

    def run_next(self) -> dict[int, Any]:
        """The stage's gradients, by their inputs."""
        stage, values = next(self._stages), self._values
        arguments = [now(values[number]) for number in stage.takes]
        for number in stage.frees:
            del values[number]
        results = stage.run(arguments)
        values.update(zip(stage.leaves, map(restrided, results, stage.strides(*self._symbols))))
        return dict(zip(stage.gradients, results[len(stage.leaves) :]))
