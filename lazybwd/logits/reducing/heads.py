"""A head whose logits are lazy: what it keeps from forward to forward, and what it has in one forward.

Several reductions of the same logits would each multiply them anew. So a head expects what its last forwards were asked
for: it computes those statistics from the chunks of the first reduction, and lets their backwards share one pass.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lazybwd._torch.dynamo import logs
from lazybwd._torch.dynamo.settings import Settings
from lazybwd.core.costs import HeadCost
from lazybwd.core.failures import Failure, attempt
from lazybwd.core.options import Options
from lazybwd.core.records import RegionRecord
from lazybwd.logits.chunked.kernel import Kernel, kernel_for
from lazybwd.logits.chunked.program import Program
from lazybwd.logits.lazy.recipe import Owned

_MOST_KERNELS = 32
"""For one head. A constant that changes at every step, such as an exponent, would otherwise compile for ever."""
_FORWARDS_EXPECTED = 2
"""What was last asked for more forwards ago than this is no longer expected."""
_MOST_EARLY = 2
"""So many reductions of one forward may take their gradients at once. Each holds one of the weight's size."""


class Statistic(NamedTuple):
    """A reduction that takes nothing but one head's logits and numbers, such as an entropy or an `argmax`."""

    program: Program
    numbers: tuple[float, ...]


class Head:
    def __init__(self, name: str, settings: Settings, options: Options, record: RegionRecord, cost: HeadCost) -> None:
        self.name, self.options, self.record, self.cost, self._settings = name, options, record, cost, settings
        self._kernels: dict[Program, Kernel] = {}
        self._asked: dict[Statistic, tuple[int, int]] = {}
        """The first and the last of the recent forwards that asked for each, after another reduction."""
        self._forwards, self._last_shared = 0, -_FORWARDS_EXPECTED

    def kernel(self, program: Program, rows: int, classes: int, with_gradient: bool) -> Kernel:
        if (kernel := self._kernels.get(program)) is None:
            if len(self._kernels) >= _MOST_KERNELS:
                self.record.fall_back(
                    f"the chunks of {self.name} run uncompiled, after {_MOST_KERNELS} different losses"
                )
                return kernel_for(program, None)
            kernel = self._kernels[program] = kernel_for(program, self._settings)
        if kernel.is_ready(rows, classes, with_gradient):
            return kernel
        if not logs.optional_compiles_allowed():
            return kernel_for(program, None)
        if isinstance(failure := attempt(lambda: kernel.prepare(rows, classes, with_gradient)), Failure):
            self.record.fall_back(f"the chunks of {self.name} run uncompiled, because their kernel failed: {failure}")
            self._kernels[program] = kernel_for(program, None)
        return self._kernels[program]

    def new_forward(self) -> "Passes":
        self._forwards += 1
        oldest = self._forwards - _FORWARDS_EXPECTED
        expected = []
        for statistic, (first, last) in list(self._asked.items()):
            if last < oldest:
                del self._asked[statistic]
            elif first < last:
                expected.append(statistic)
        return Passes(self, expected, self._last_shared >= oldest)

    def on_asked(self, statistic: Statistic) -> None:
        first, _ = self._asked.get(statistic, (self._forwards, 0))
        self._asked[statistic] = first, self._forwards

    def on_shared_rows(self) -> None:
        """Several reductions of one forward need a backward for the same rows."""
        self._last_shared = self._forwards


class Passes:
    """The passes over one forward's logits. A wrong expectation costs one kernel or one matmul."""

    def __init__(self, head: Head, expected: Sequence[Statistic], shares_its_backward: bool) -> None:
        self._head, self._expected, self._shares_its_backward = head, expected, shares_its_backward
        self._found: dict[Statistic, list[list[Tensor]]] = {}
        """For each chunk, its rows and then its results."""
        self._has_begun, self._early, self._trained_rows = False, 0, 0

    def begin(self, own: Statistic | None = None) -> Callable[[Tensor, Tensor, Tensor | None], None] | None:
        """What the coming pass should show its chunks to, if anything."""
        is_first, self._has_begun = not self._has_begun, True
        if own and not is_first:
            self._head.on_asked(own)
        wanted = [statistic for statistic in self._expected if statistic != own]

        def on_chunk(logits: Tensor, rows: Tensor, bias: Tensor | None) -> None:
            for statistic in wanted:
                program, numbers = statistic
                shared = [] if bias is None else [bias.reshape(-1).to(program.precision)]
                shared += [logits.new_tensor(numbers, dtype=program.precision)] if numbers else []
                kernel = self._head.kernel(program, len(logits), logits.shape[1], with_gradient=False)
                self._found.setdefault(statistic, []).append([rows, *kernel([logits], shared)])

        return on_chunk if is_first and wanted else None

    def found(self, statistic: Statistic | None, rows: Tensor, every: int) -> tuple[Tensor, list[Tensor]] | None:
        """Whether each of those rows has its results already, and the results. The head has `every` rows."""
        if statistic is None or statistic not in self._found:
            return None
        known, *results = map(torch.cat, zip(*self._found[statistic]))
        places = rows.new_full((every,), -1).index_copy_(0, known, torch.arange(len(known), device=rows.device))[rows]
        return places >= 0, [result[places] for result in results]

    def may_be_early(self, is_alone: bool) -> bool:
        """Whether a sum may take its gradients in the forward. One that `is_alone` can share no pass."""
        is_early = self._early < _MOST_EARLY and (is_alone or not self._shares_its_backward)
        self._early += is_early
        return is_early

    def on_trained(self, rows: int, every: int) -> None:
        self._trained_rows += rows
        if self._trained_rows > every:
            self._head.on_shared_rows()


class Events(Protocol):
    def on_reduced(self, is_differentiable: bool) -> None: ...

    def on_long_way(self) -> None: ...


class Forward:
    """The `head` of a `Product` in eager."""

    def __init__(self, head: Head, owned: Owned, passes: Passes, events: Events) -> None:
        self.head, self.owned, self.passes, self.events = head, owned, passes, events
        self.key = object()
        """Under this a backward collects the head's gradients. The head's node holds it, and so no memory."""
