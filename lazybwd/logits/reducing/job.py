"""A record with its real tensors, and the loop over its chunks."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lazybwd.core.activity import EventKind
from lazybwd.logits.chunked import chunks, head_products
from lazybwd.logits.chunked.kernel import Kernel, new_chunk
from lazybwd.logits.chunked.program import lower, wide
from lazybwd.logits.lazy.recipe import Factors
from lazybwd.logits.recording import terms
from lazybwd.logits.recording.terms import Constants, Term
from lazybwd.logits.reducing.heads import Forward, Statistic


class Matmul(NamedTuple):
    """A head's linear layer, for any of its rows."""

    forward: Forward
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None

    @staticmethod
    def of(forward: Forward, factors: Factors) -> "Matmul":
        hidden, weight, bias = factors
        return Matmul(forward, hidden.reshape(-1, hidden.shape[-1]), head_products.aligned(weight), bias)

    def new_chunk(self, rows: int) -> Tensor:
        return new_chunk(self.hidden, rows, len(self.weight))

    def fill(self, chunk: Tensor, rows: Tensor, zeros: int = 0) -> Tensor:
        """The product of those rows, without the bias, in the first rows of `chunk`. So many at the end are zeros."""
        logits, others = chunk[: len(rows)], len(rows) - zeros
        head_products.for_logits(logits[:others], self.hidden.index_select(0, rows[:others]), self.weight)
        logits[others:].zero_()
        return logits

    def note(self, rows: int, held: int, totals: "Totals | None", zeros: int = 0) -> None:
        """For the report: a pass over `rows`, of which it held that many at a time."""
        products = 1 + (sum(gradient is not None for gradient in totals.gradients[:2]) if totals else 0)
        row = len(self.weight) * self.weight.element_size()
        event = 2 * (products * rows - zeros) * self.weight.numel(), row * rows * (1 + bool(totals)), row * held
        self.forward.head.record.activity.note(EventKind.CHUNKS, *event)


class Totals:
    """The gradients of a head's hidden state, weight and bias, summed over chunks in at least float32."""

    def __init__(self, matmul: Matmul, wanted: Sequence[bool]) -> None:
        factors = zip((matmul.hidden, matmul.weight, matmul.bias), [*wanted, False])
        self.gradients = [
            torch.zeros_like(factor, dtype=wide(factor.dtype)) if is_wanted and factor is not None else None
            for factor, is_wanted in factors
        ]

    def add(self, matmul: Matmul, gradient: Tensor, rows: Tensor) -> None:
        """`gradient` is that of the logits in those rows."""
        for_hidden, for_weight, for_bias = self.gradients
        if for_hidden is not None:
            by_rows = for_hidden.new_empty(len(rows), for_hidden.shape[1])
            head_products.for_hidden(by_rows, gradient, matmul.weight, exact=False)
            for_hidden.index_add_(0, rows, by_rows)
        if for_weight is not None:
            head_products.for_weight(for_weight, gradient, matmul.hidden.index_select(0, rows), adds=True, exact=False)
        if for_bias is not None:
            for_bias.view(-1).add_(gradient.sum(0, dtype=for_bias.dtype))


class Outcome(NamedTuple):
    results: list[Tensor]
    """For every row. A row that was not taken has zeros."""
    gradients: list[Tensor]
    """Of the trained operands."""


class Job:
    def __init__(
        self,
        term: Term,
        reduction: str,
        constants: Constants,
        labels: Tensor | None,
        factors: Mapping[Forward, Factors],
    ) -> None:
        """`labels` is a matrix, with a row for each of the term's."""
        device = next(iter(factors.values())).hidden.device
        lowered = lower(term, reduction, constants, 0 if labels is None else labels.shape[1], device)
        self.program, self.products, self._labels = lowered.program, lowered.products, labels
        self.matmuls = [Matmul.of(product.head, factors[product.head]) for product in self.products]
        self.rows = [product.rows.flat() for product in self.products]
        """For each product, the head's row at each place. A place is a row of the logits as they are reduced."""
        self.places, precision = len(self.rows[0]), self.program.precision
        self._by_row = [(operand, operand.rows.flat()) for operand in lowered.by_row]
        self.trained = [operand for operand in (*lowered.by_row, *lowered.shared) if operand.is_trained]
        self._shared = [matmul.bias.reshape(-1).to(precision) for matmul in self.matmuls if matmul.bias is not None]
        self._shared += [operand.value.detach() for operand in lowered.shared]
        numbers = [operand.value for operand in lowered.numbers]
        one = torch.ones((), dtype=precision, device=device)
        self.numbers = torch.stack([(one * number).to(precision) for number in numbers]) if numbers else None
        self._shared += [] if self.numbers is None else [self.numbers]
        has_no_tensor = not (lowered.by_row or lowered.shared or any(isinstance(n, Tensor) for n in numbers))
        is_a_statistic = has_no_tensor and labels is None and len(self.products) == 1
        self.statistic = Statistic(self.program, tuple(numbers)) if is_a_statistic else None

    @property
    def is_differentiable(self) -> bool:
        return bool(self.trained) or any(map(terms.is_trained, self.products))

    def has_finite_rows(self) -> Tensor:
        """For each place, whether its hidden states are finite."""
        return torch.stack([m.hidden.isfinite().all(1)[rows] for m, rows in zip(self.matmuls, self.rows)]).all(0)

    def rows_per_chunk(self, with_gradient: bool, more_at_once: int = 0) -> int:
        at_once = len(self.matmuls) + sum(operand.width != 1 for operand, _ in self._by_row) + more_at_once
        classes = max(len(matmul.weight) for matmul in self.matmuls)
        rows, width = self.matmuls[0].hidden.shape
        usual = chunks.rows_per_chunk(rows, classes, self.program.device, at_once)
        # Without a gradient stock may hold no more than the logits, and the weight's copy is as large as `width` rows.
        return usual if with_gradient else min(usual, max(rows - width, usual // 8, 2))

    def kernel(self, rows: int, with_gradient: bool) -> Kernel:
        matmul = next((m for m, product in zip(self.matmuls, self.products) if product.width is None), self.matmuls[0])
        return matmul.forward.head.kernel(self.program, rows, len(matmul.weight), with_gradient)

    def inputs(self, places: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """All that the program takes at those places, but the chunks."""
        by_row = [operand.value.detach().index_select(0, rows[places]) for operand, rows in self._by_row]
        return by_row + ([] if self._labels is None else [self._labels[places]]), self._shared

    def run(
        self,
        places: Tensor,
        tangent: Tensor | None = None,
        totals: Sequence[Totals | None] = (),
        on_chunk: chunks.OnChunk | None = None,
    ) -> Outcome:
        """With a `tangent` for every place, it adds each product's gradients to its `totals`, if it has any."""
        totals, outcome = totals or [None] * len(self.matmuls), self._before_any_chunk(tangent is not None)
        places, padding = self._with_the_padding_last(places)
        left = len(places)
        for number, (own, read) in enumerate(in_chunks(places, self.rows_per_chunk(tangent is not None))):
            if not number:  # The later chunks are no larger.
                memories = [matmul.new_chunk(len(read)) for matmul in self.matmuls]
                kernel = self.kernel(len(read), tangent is not None)
                for matmul, total in zip(self.matmuls, totals):
                    matmul.note(len(places), len(read), total, padding)
            rows, left = [of_all[read] for of_all in self.rows], left - len(own)
            zeros = min(len(own), max(0, padding - left))
            logits = [matmul.fill(memory, its, zeros) for matmul, memory, its in zip(self.matmuls, memories, rows)]
            if on_chunk:
                on_chunk(logits[0], rows[0], self.matmuls[0].bias)
            by_row, shared = self.inputs(read)
            found = kernel([*logits, *by_row], shared, None if tangent is None else tangent_at(tangent, own, read))
            self._collect(outcome, found, own)
            for matmul, gradient, its, total in zip(self.matmuls, logits, rows, totals):
                if total:
                    total.add(matmul, gradient[: len(own)], its[: len(own)])
        return outcome

    def _with_the_padding_last(self, places: Tensor) -> tuple[Tensor, int]:
        """Also how many places those are. `skip_padding` makes zeros of their hidden states, which need no matmul."""
        if not all(matmul.forward.head.options.skip_padding for matmul in self.matmuls):
            return places, 0
        is_text = torch.stack([m.hidden.any(1)[rows[places]] for m, rows in zip(self.matmuls, self.rows)]).any(0)
        return torch.cat([places[is_text], padding := places[~is_text]]), len(padding)

    def _before_any_chunk(self, with_gradient: bool) -> Outcome:
        program = self.program
        first = {"any": torch.bool, "all": torch.bool, "argmax": torch.int64, "argmin": torch.int64}
        dtypes = [first.get(program.reduction, program.precision), torch.int64][: program.outputs[0]]
        results = [torch.zeros(self.places, program.picked, dtype=dtype, device=program.device) for dtype in dtypes]
        operands = self.trained if with_gradient else ()
        return Outcome(results, [torch.zeros_like(operand.value, dtype=program.precision) for operand in operands])

    def _collect(self, outcome: Outcome, found: Sequence[Tensor], places: Tensor) -> None:
        for whole, part in zip(outcome.results, found):
            whole.index_copy_(0, places, part[: len(places)])
        for operand, whole, part in zip(self.trained, outcome.gradients, found[len(outcome.results) :]):
            if operand.rows is None:
                whole.add_(part)
            else:
                whole.index_add_(0, operand.rows.flat()[places], part[: len(places)])

    def whole(self) -> Tensor:
        """The term itself, as a matrix. Only the rows that it has are multiplied."""
        logits = [
            matmul.hidden.index_select(0, rows) @ matmul.weight.t() for matmul, rows in zip(self.matmuls, self.rows)
        ]
        for matmul in self.matmuls:
            matmul.note(self.places, self.places, None)
        by_row, shared = self.inputs(torch.arange(self.places, device=self.program.device))
        return self.program.values([*logits, *by_row, *shared])[self.program.reduced]


def in_chunks(places: Tensor, size: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Each chunk's places, and those to read. A kernel is compiled for two rows or more, so a single row goes twice."""
    for own in places.tensor_split(-(-len(places) // size)) if len(places) else ():
        yield own, own.repeat(2) if len(own) == 1 else own


def tangent_at(tangent: Tensor, own: Tensor, read: Tensor) -> Tensor:
    """A row that goes twice counts once."""
    found = tangent[read]
    if len(own) < len(read):
        found[1] = 0
    return found
