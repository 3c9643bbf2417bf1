"""Computes formulas from real tensors. A program is a list of steps on small boolean arrays, written as JSON.

It is text so that it can be the argument of an operator in a cached graph. It never waits for a device.
"""

import functools
import hashlib
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazybwd._torch.fx.nodes import CUDNN_FALSE
from lazybwd.core.values import Expr
from lazybwd.rows.analysis.formulas import ORDINARY, Array, Atom, Block, Formula, Join

Ints = list[int]


def _any(flags: Tensor, dims: Ints) -> Tensor:
    """A CPU has a vectorised `amax` of bytes, and no such `any`."""
    return flags.view(torch.uint8).amax(dims).view(torch.bool) if dims else flags


def _nonzero(value: Tensor, dims: Ints) -> Tensor:
    """A NaN is not zero."""
    if dims and value.is_floating_point():
        return value.amax(dims).bool() | value.amin(dims).bool()
    return _any(value.bool(), dims)


def _ordinary(value: Tensor) -> Tensor:
    """A large addend anywhere might cancel a mask, so then nothing is certain."""
    return (value >= -ORDINARY) & (value.amax() <= ORDINARY)


def _narrow(flags: Tensor, shape: Ints, window: Ints) -> Tensor:
    length, start, step = window
    return flags.reshape(shape)[:, max(start, 0) :: step][:, :length]


def _widen(flags: Tensor, shape: Ints, window: Ints) -> Tensor:
    (outer, length, inner), (total, start, step) = shape, window
    result = flags.new_zeros(outer, total, inner)
    result[:, max(start, 0) :: step][:, :length] = flags.reshape(shape)
    return result


def _earlier(flags: Tensor, shape: Ints, _: Ints) -> Tensor:
    return flags.reshape(shape).flip(1).cumsum(1).flip(1).bool()


def _put(flags: Tensor, *arguments: Any) -> Tensor:
    """An index that is out of range is clamped, so that the program's own operator raises the error."""
    *indices, source, target = arguments
    flat = sum(
        index.clamp(-size, size - 1) % size * stride
        for index, size, stride in zip(indices, target, torch.empty(target, device="meta").stride())
    )
    counts = flags.new_zeros(target, dtype=torch.int32).flatten()
    return counts.index_add_(0, torch.broadcast_to(flat, source).flatten(), flags.flatten().int()).bool()  # type: ignore[arg-type]


def _put_along(index: Tensor, target: Ints, dims: Ints) -> Tensor:
    (dim,) = dims
    return index.new_zeros(target, dtype=torch.bool).scatter_(dim, index.long().clamp(0, target[dim] - 1), True)


STEPS: dict[str, Callable[..., Tensor]] = {
    "nonzero": _nonzero,
    "minus_infinity": lambda value: value == -torch.inf,
    "least": lambda value: value <= torch.finfo(value.dtype).min,
    "finite_false": lambda value: value == CUDNN_FALSE,
    "ordinary": _ordinary,
    "triangle": lambda flags: flags.tril(),
    "any": _any,
    "narrow": _narrow,
    "widen": _widen,
    "earlier": _earlier,
    "put": _put,
    "put_along": _put_along,
    "not": torch.logical_not,
    "and": lambda *terms: functools.reduce(torch.bitwise_and, terms),
    "or": lambda *terms: functools.reduce(torch.bitwise_or, terms),
    "place": lambda flags, shape, order: flags.reshape(shape).permute(order),
    "expand": Tensor.expand,
}
"""Each takes its tensors, and then lists of numbers."""
_TRUE = 0
"""The values of a program are this constant, its facts, and the results of its steps."""


class Program(NamedTuple):
    text: str
    facts: list[int]
    """The numbers of the facts that it takes."""
    sizes: list[Expr]
    """The symbolic sizes that it takes."""


def program_for(results: Sequence[Block]) -> Program:
    writer = _Writer()
    places = [writer.block(block) for block in results]
    facts = list(writer.facts)

    def place(value: tuple[str, int]) -> int:
        kind, number = value
        return {"true": _TRUE, "fact": 1 + number, "step": 1 + len(facts) + number}[kind]

    steps = [(name, list(map(place, inputs)), numbers) for name, inputs, numbers in writer.steps]
    return Program(json.dumps([steps, list(map(place, places))], separators=(",", ":")), facts, list(writer.sizes))


_Value = tuple[str, int]


class _Writer:
    def __init__(self) -> None:
        self.steps: dict[tuple[str, tuple[_Value, ...], Any], int] = {}
        self.facts: dict[int, int] = {}
        self.sizes: dict[Expr, int] = {}
        self._arrays: dict[Array, _Value] = {}
        self._joins: dict[tuple[str, frozenset[_Value]], _Value] = {}
        self._digest = functools.cache(self._digest_of)

    def _digest_of(self, part: Formula | Array | None) -> str:
        """Orders the terms of a formula alike in every process, so that Inductor's cache knows the program again."""
        if isinstance(part, Join):
            fields: object = part.is_and, sorted(map(self._digest, part.terms))
        elif isinstance(part, Atom):
            fields = self._digest(part.array), part[1:]
        else:
            fields = part and (part.step, part.source and self._digest(part.source.formula), part.facts, part.numbers)
        return hashlib.sha256(repr(fields).encode()).hexdigest()

    def _step(self, name: str, inputs: Sequence[_Value], *numbers: Sequence[Expr]) -> _Value:
        """A symbolic size is written as a string, which holds its position among `sizes`."""
        written = tuple(
            tuple(n if isinstance(n, int) else str(self.sizes.setdefault(n, len(self.sizes))) for n in group)
            for group in numbers
        )
        return "step", self.steps.setdefault((name, tuple(inputs), written), len(self.steps))

    def block(self, block: Block) -> _Value:
        return self._step("expand", [self._formula(block.formula, len(block.shape))], block.shape)

    def _array(self, array: Any) -> _Value:
        if array not in self._arrays:
            inputs = [self.block(array.source)] if array.source else []
            inputs += [("fact", self.facts.setdefault(fact, len(self.facts))) for fact in array.facts]
            self._arrays[array] = self._step(array.step, inputs, *array.numbers)
        return self._arrays[array]

    def _formula(self, formula: Formula, rank: int) -> _Value:
        if isinstance(formula, Atom):
            value, own = self._array(formula.array), [axis.dim for axis in formula.axes]
            dims = [*own, *(dim for dim in range(rank) if dim not in own)]
            shape = [*(axis.size for axis in formula.axes), *[1] * (rank - len(own))]
            value = self._step("not", [value]) if formula.is_negated else value
            return self._step("place", [value], shape, list(map(dims.index, range(rank))))
        if not formula.terms:
            return ("true", 0) if formula.is_and else self._step("not", [("true", 0)])
        name = "and" if formula.is_and else "or"
        terms = frozenset(self._formula(term, rank) for term in sorted(formula.terms, key=self._digest))
        if (name, terms) not in self._joins:
            # Each layer's set is the next one's with a term more, so it starts from the largest that is known.
            known = [others for its_name, others in self._joins if its_name == name and others < terms]
            start = max(known, key=len, default=frozenset())
            inputs = [*([self._joins[name, start]] if start else []), *sorted(terms - start)]
            self._joins[name, terms] = self._step(name, inputs)
        return self._joins[name, terms]


@functools.lru_cache(256)
def _parsed(text: str) -> tuple[list[Any], list[int]]:
    """Each step also gets the values that it is the last to read."""
    steps, results = json.loads(text)
    last = {place: index for index, (_, inputs, _) in enumerate(steps) for place in inputs if place not in results}
    return [(*step, [place for place in step[1] if last.get(place) == i]) for i, step in enumerate(steps)], results


def run(text: str, facts: Sequence[Tensor], sizes: Sequence[int], device: torch.device) -> list[Tensor]:
    """Each result is flat, and has memory of its own."""
    steps, results = _parsed(text)
    values: list[Any] = [torch.ones((), dtype=torch.bool, device=device), *(fact.to(device) for fact in facts)]
    for name, inputs, numbers, frees in steps:
        groups = ([sizes[int(n)] if type(n) is str else n for n in group] for group in numbers)
        values.append(STEPS[name](*map(values.__getitem__, inputs), *groups))
        for place in frees:
            values[place] = None
    return [values[place].clone(memory_format=torch.contiguous_format).view(-1) for place in results]
