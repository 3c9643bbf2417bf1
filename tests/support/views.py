"""Tangents in many layouts: a few by name, and random chains of views for hypothesis."""

import math

import torch
from hypothesis import strategies as st


def transposed(*size):
    return torch.randn(size[::-1]).permute(*reversed(range(len(size))))


def expanded(*size):
    return torch.randn(*size[:-1], 1).expand(size)


def sliced(*size):
    return torch.randn(*size[:-1], size[-1] + 3)[..., 3:]


def misaligned(*size):
    return torch.randn(math.prod(size) + 1)[1:].view(size)


def scalar(*size):
    return torch.randn(()).expand(size)


LAYOUTS = [torch.randn, transposed, expanded, sliced, misaligned, scalar]


@st.composite
def view_chains(draw, size, depth=3):
    """A function that makes a random tensor of this size, as a chain of views of some other tensor."""
    size = tuple(size)
    if not depth or not size:
        return lambda: torch.randn(size)
    dim = draw(st.integers(0, len(size) - 1))

    def base(changed):
        return draw(view_chains(changed, depth - 1))

    def resized(length):
        return base((*size[:dim], length, *size[dim + 1 :]))

    kind = draw(st.sampled_from(["permute", "expand", "narrow", "step", "select", "unfold", "none"]))
    if kind == "permute":
        order = draw(st.permutations(range(len(size))))
        make = base([size[order.index(d)] for d in range(len(size))])
        return lambda: make().permute(order)
    if kind == "expand":
        make = resized(1)
        return lambda: make().expand(size)
    if kind == "narrow":
        start = draw(st.integers(0, 3))
        make = resized(size[dim] + 3)
        return lambda: make().narrow(dim, start, size[dim])
    if kind == "step":
        make = resized(2 * size[dim])
        return lambda: make()[(slice(None),) * dim + (slice(None, None, 2),)]
    if kind == "select":
        make = base((*size[:dim], 2, *size[dim:]))
        return lambda: make().select(dim, 1)
    if kind == "unfold" and len(size) > 1:
        make = base((*size[:-2], size[-2] + size[-1] - 1))
        return lambda: make().unfold(-1, size[-1], 1)
    return base(size)
