"""A record without its tensors: what a kernel does to one chunk of logits, and how it finds their gradient."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazybwd.logits.recording import formulas, terms
from lazybwd.logits.recording.terms import Constants, Operand, Product, Role, Step, Term, Width

_FLOAT16_GAIN = 1024
"""A float16 gradient of the logits may be computed before a `GradScaler`'s scale is known. It then gets this size."""


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class Input(NamedTuple):
    dtype: torch.dtype
    width: Width
    is_trained: bool = False


class Line(NamedTuple):
    name: str
    """A key of `formulas.STEPS`."""
    inputs: tuple[tuple[str, int], ...]
    """By its number, each is an input, one of the numbers after those, or the result of a line after those."""
    constants: Constants = ()


@dataclass(frozen=True)
class Program:
    """Its inputs are the chunks, the matrices with a row for each of their rows, and the vectors, in this order."""

    chunks: tuple[Input, ...]
    """Of the heads' products. The gradient of a trained one is written over it."""
    by_row: tuple[Input, ...]
    """The labels come last."""
    shared: tuple[Input, ...]
    """The biases come first. The numbers come last, in one vector."""
    numbers: int
    lines: tuple[Line, ...]
    reduced: int
    reduction: str
    constants: Constants
    has_labels: bool
    precision: torch.dtype
    device: torch.device

    @functools.cached_property
    def inputs(self) -> tuple[Input, ...]:
        return (*self.chunks, *self.by_row, *self.shared)

    @property
    def picked(self) -> int:
        """How many results each row has."""
        return (self.by_row[-1].width if self.has_labels else dict(self.constants).get("k")) or 1

    def has(self, *names: str) -> bool:
        return any(line.name in names for line in self.lines)

    def values(self, inputs: Sequence[Tensor], end: int | None = None) -> list[Tensor]:
        """All that the lines up to `end` take and give."""
        values = []
        for value in inputs:
            values.append(value.to(self.precision) if value.is_floating_point() else value)
        values += values[-1].unbind() if self.numbers else ()
        for name, sources, constants in self.lines[:end]:
            values.append(formulas.STEPS[name](**{key: values[slot] for key, slot in sources}, **dict(constants)))
        return values

    def reduce(self, rows: Tensor, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        labels = [inputs[len(self.chunks) + len(self.by_row) - 1]] * self.has_labels
        return tuple(formulas.REDUCTIONS[self.reduction](rows, *labels, **dict(self.constants)))

    def run(self, inputs: Sequence[Tensor], tangent: Tensor | None) -> tuple[Tensor, ...]:
        """The results, and with a `tangent` for the first one also the gradients of the trained operands."""
        trained = [] if tangent is None else self._trained
        leaves, is_a_loss = list(inputs), self.is_a_cross_entropy
        with torch.set_grad_enabled(bool(trained)):
            for place in trained:
                leaves[place] = inputs[place].to(self.precision).detach().requires_grad_()
            values = self.values(leaves, -1 if is_a_loss else None)
            if is_a_loss:
                root, labels = values[self.lines[-1].inputs[0][1]], inputs[len(self.chunks) + len(self.by_row) - 1]
                picked, tangent = _log_probability(root.detach(), labels, tangent, **dict(self.constants))
                results: tuple[Tensor, ...] = (picked,)
            else:
                root, *_ = results = self.reduce(values[self.reduced], inputs)
        gradients = torch.autograd.grad(root, list(map(leaves.__getitem__, trained)), tangent) if trained else ()
        outputs = list(map(Tensor.detach, results))
        for place, gradient in zip(trained, gradients):
            if place < len(self.chunks):
                inputs[place].copy_(gradient)
            else:
                outputs.append(gradient)
        return tuple(outputs)

    @functools.cached_property
    def _trained(self) -> list[int]:
        return [place for place, spec in enumerate(self.inputs) if spec.is_trained]

    @functools.cached_property
    def outputs(self) -> tuple[int, int]:
        """How many results `run` returns, and how many gradients."""
        has_indices = self.reduction in ("amax", "amin", "max", "min", "topk")
        return 1 + has_indices, sum(spec.is_trained for spec in (*self.by_row, *self.shared))

    @functools.cached_property
    def is_a_cross_entropy(self) -> bool:
        is_last = self.reduced == len(self.inputs) + self.numbers + len(self.lines) - 1
        return self.reduction == "pick" and is_last and bool(self.lines) and self.lines[-1].name == "log_softmax"

    def float16_unit(self, tangent: Tensor, numbers: Tensor | None) -> Tensor:
        """What to divide a tangent by, so that the logits' gradient neither overflows nor vanishes in float16."""
        steepest, first = tangent.abs().amax(), len(self.inputs)
        for name, sources, _ in self.lines:
            for key, slot in sources:
                if name in ("mul", "div") and numbers is not None and first <= slot < first + self.numbers:
                    factor = numbers[slot - first].abs()
                    steepest = steepest / factor if (name, key) == ("div", "other") else steepest * factor
        return torch.where((steepest > 0) & steepest.isfinite(), steepest / _FLOAT16_GAIN, 1)


def _log_probability(
    scores: Tensor, labels: Tensor, tangent: Tensor | None, smoothing: float = 0.0
) -> tuple[Tensor, Tensor | None]:
    """A pick from a `log_softmax`, with its gradient. By hand it passes over the rows once less than autograd's."""
    largest = scores.amax(1, keepdim=True)
    powers = (scores - largest).exp()
    total, target = powers.sum(1, keepdim=True), scores.gather(1, labels)
    if smoothing:
        target = (1 - smoothing) * target + smoothing * scores.mean(1, keepdim=True)
    picked = target - largest - total.log()
    if tangent is None:
        return picked, None
    shares = powers * total.reciprocal()
    if smoothing:
        shares = shares - smoothing / scores.shape[1]
    return picked, torch.where(formulas.is_label(scores, labels), shares - (1 - smoothing), shares) * -tangent


class Lowered(NamedTuple):
    """A program, and the leaves that its inputs are taken from."""

    program: Program
    products: list[Product]
    by_row: list[Operand]
    shared: list[Operand]
    numbers: list[Operand]


def lower(term: Term, reduction: str, constants: Constants, picked: int, device: torch.device) -> Lowered:
    """`picked` is the number of labels that each row has."""
    every = terms.terms_in(term)
    products: dict[tuple[Any, Any], Product] = {}
    for product in sorted(terms.products_in(term), key=terms.is_trained):  # One chunk serves a detached alias too.
        products[product.head, product.rows] = product
    operands = {role: [leaf for leaf in every if isinstance(leaf, Operand) and leaf.role is role] for role in Role}
    by_row, shared, numbers = operands[Role.BY_ROW], operands[Role.SHARED], operands[Role.NUMBER]
    dtypes = [step.dtype for step in every if not isinstance(step, Operand) and step.dtype.is_floating_point]
    precision = functools.reduce(torch.promote_types, dtypes, torch.float32)
    biased = [key for key, product in products.items() if product.has_bias]

    def spec(leaf: Product | Operand) -> Input:
        return Input(leaf.dtype, leaf.width, terms.is_trained(leaf))

    inputs = [*products, *by_row, *["labels"] * bool(picked), *(("bias", key) for key in biased), *shared]
    inputs += ["numbers", *numbers] if numbers else []
    slots: dict[Any, int] = {key: slot for slot, key in enumerate(inputs)}
    lines: dict[Line, int] = {}

    def line(name: str, constants: Constants = (), **sources: int) -> int:
        return lines.setdefault(Line(name, tuple(sources.items()), constants), len(inputs) + len(lines))

    for part in every:
        if isinstance(part, Product):
            slot = slots[key := (part.head, part.rows)]
            slot = line("add", input=slot, other=slots["bias", key]) if part.has_bias else slot
            is_cut = terms.is_trained(products[key]) and not terms.is_trained(part)
            slots[part] = line("detach", input=slot) if is_cut else slot
        elif isinstance(part, Step):
            sources = {name: slots[source] for name, source in part.inputs}
            slots[part] = sources["input"] if part.name == "widen" else line(part.name, part.constants, **sources)
    biases = (Input(precision, products[key].width) for key in biased)
    program = Program(
        chunks=tuple(map(spec, products.values())),
        by_row=(*map(spec, by_row), *[Input(torch.int64, picked)] * bool(picked)),
        shared=(*biases, *map(spec, shared), *[Input(precision, len(numbers))] * bool(numbers)),
        numbers=len(numbers),
        lines=tuple(lines),
        reduced=slots[term],
        reduction=reduction,
        constants=constants,
        has_labels=bool(picked),
        precision=precision,
        device=device,
    )
    return Lowered(program, list(products.values()), by_row, shared, numbers)
