"""A variant that runs as several graphs, and one run of it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lazybwd._torch.aot.inductor import Boxed
from lazybwd._torch.fx.graphs import SpecGraph
from lazybwd._torch.fx.shapes import SymbolTable
from lazybwd.core.restride import restrided
from lazybwd.passes.stages import Piece


class Late(NamedTuple):
    """Stands for an argument until it is read. Each stage that reads it calls `get`."""

    get: Callable[[], Any]


def now(value: Any) -> Any:
    return value.get() if type(value) is Late else value


class _Stage(NamedTuple):
    run: Boxed
    takes: list[int]
    frees: list[int]
    leaves: list[int]
    strides: Callable[[Sequence[int]], Any]
    """Those that later stages expect of what it leaves."""
    gradients: list[int]


class StagedBackward:
    def __init__(
        self, pieces: Sequence[Piece], compile_graph: Callable[[SpecGraph], Boxed], symbols: SymbolTable, outputs: int
    ) -> None:
        self.num_symbols, self.num_outputs, self.stages = len(symbols.symbols), outputs, list[_Stage]()
        last_read = {number: stage for stage, piece in enumerate(pieces) for number in piece.takes}
        for stage, piece in enumerate(pieces):
            frees = [number for number in piece.takes if last_read[number] == stage]
            strides = symbols.evaluator([layout.stride for layout in piece.leaves.values()])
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
        values.update(zip(stage.leaves, map(restrided, results, stage.strides(self._symbols))))
        return dict(zip(stage.gradients, results[len(stage.leaves) :]))
