"""How compile time, step time and memory grow with ten times the layers, outputs or regions: lazybwd against stock.

The tensors are tiny and by default Inductor is left out, so what is measured is the backends' own cost.
"""

import sys
import types
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from tqdm import tqdm

from models import isolate
from models.contenders import STOCK, TESTED
from models.performance import measure, warmed_up
from models.rows import Row
from models.settings import Settings, add_process_flags, base_parser, positive
from models.table import markdown
from models.task import Batch, Task

WIDTH = 16
FACTOR = 10
COLUMNS = {
    "compilation_latency": ("first step, s", 1),
    "warmup_latency": ("to the steady plan, s", 1),
    "abs_latency": ("step, us", 1e3),
    "python_calls": ("Python calls a step", 1),
    "dynamo_peak_mem": ("peak tensors, KiB", 1e9 / 2**10),
    "python_blocks": ("Python blocks kept, thousands", 1e-3),
}


class Heads(nn.Module):
    def __init__(self, layers: int, heads: int) -> None:
        super().__init__()
        self.trunk = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(layers)))
        self.heads = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(heads))

    def forward(self, x: Tensor) -> list[Tensor]:
        features = self.trunk(x)
        return [head(features).tanh() for head in self.heads]


class Chain(nn.Module):
    """Blocks that each have code of their own, because Dynamo would serve equal ones with one region."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(self._block(f"forward_{index}") for index in range(length))

    @staticmethod
    def _block(name: str) -> nn.Module:
        forward = types.FunctionType(Heads.forward.__code__.replace(co_name=name), globals())
        return type(Heads.__name__, (Heads,), {"forward": forward})(layers=1, heads=2)

    def forward(self, x: Tensor) -> list[Tensor]:
        for block in self.blocks:
            x = block(x)[0]
        return [x]


def _task(model: nn.Module, blocks: Callable[[Chain], nn.ModuleList] | None = None) -> Task:
    """Every other output is unused and the tangents are expanded, so that each mechanism has work to do."""

    def loss(outputs: list[Tensor], batch: Batch) -> Tensor:
        return torch.stack([output.sum() for output in outputs[::2]]).sum()

    return Task(model, [Batch((torch.randn(8, WIDTH),))], loss, blocks=blocks)


AXES: dict[str, Callable[[int], Task]] = {
    "layers": lambda count: _task(Heads(layers=count, heads=2)),
    "outputs": lambda count: _task(Heads(layers=1, heads=count)),
    "regions": lambda count: _task(Chain(count), blocks=lambda chain: chain.blocks),
}


def measure_here(axis: str, count: int, settings: Settings) -> dict[str, Row]:
    torch.manual_seed(0)
    task = AXES[axis](count)
    rows = measure(task, settings, *warmed_up(task, settings, Row(settings.device, axis)))
    return {row.contender: row for row in rows}


def lines(axis: str, small: dict[str, Row], large: dict[str, Row]) -> list[list[str]]:
    table = []
    for column, (words, scale) in COLUMNS.items():
        line = [axis, words]
        for role in (STOCK, TESTED):
            a, b = (getattr(rows[role], column) * scale for rows in (small, large))
            line += [f"{a:.2f} -> {b:.2f}", f"{b / a:.1f}x" if a > 0 else ""]
        table.append(line)
    graphs = [f"{small[role].unique_graphs} -> {large[role].unique_graphs}" for role in (STOCK, TESTED)]
    return [*table, [axis, "regions compiled", graphs[0], "", graphs[1], ""]]


def main(argv: Sequence[str] | None = None) -> int:
    parser = base_parser("models.growth", __doc__, backend="lazybwd_eager")
    parser.add_argument("--only", nargs="+", choices=list(AXES), default=list(AXES), help="what to multiply")
    parser.add_argument("--base", type=positive, default=8, help="how many the smaller model has (%(default)s)")
    add_process_flags(parser)
    flags = parser.parse_args(argv)
    settings, table, status = Settings.from_flags(flags), [], 0
    for axis in tqdm(flags.only, unit="axis"):
        try:
            small, large = (
                isolate.call("models.growth:measure_here", axis, count, settings, timeout=settings.timeout)
                for count in (flags.base, FACTOR * flags.base)
            )
            table += lines(axis, small, large)
        except isolate.ProcessFailed as failure:
            print(f"{failure.log}{axis}: {failure.reason}", file=sys.stderr)
            status = 1
    header = [f"{flags.base} -> {FACTOR * flags.base}", "Measure", f"stock {settings.stock}", "Growth"]
    print(markdown([*header, settings.backend, "Growth"], table))
    return status


if __name__ == "__main__":
    sys.exit(main())
