"""Compares named tensors. `None` is not zeros, and NaN matches nothing."""

import torch

EXACT = 1e-12
"""The tolerance between two runs of one backend."""


def copy_of(tensor):
    """A vmapped tensor has no value outside its backward, so it counts as a zero."""
    if tensor is None:
        return None
    if torch._C._functorch.is_legacy_batchedtensor(tensor):
        return torch.zeros(())
    dense = tensor.detach().to_dense()
    return torch.empty_like(dense).copy_(dense)  # The clone of lazy logits would be lazy too.


def copies(tensors):
    return {name: copy_of(tensor) for name, tensor in tensors.items()}


def other_facts(actual, expected):
    """What differs between two dicts of plain values, in words, or an empty string."""
    pairs = {name: (actual.get(name, 0), expected.get(name, 0)) for name in expected | actual}
    return "; ".join(f"{name} is {got}, not {want}" for name, (got, want) in pairs.items() if got != want)


def difference(actual, expected, tolerance, none_is_zeros=False):
    """What differs between two dicts of tensors, in words, or an empty string."""
    norms = {name: float(tensor.double().norm()) for name, tensor in expected.items() if tensor is not None}
    # A gradient that cancels out, as a bias's before a batch norm does, is only the rounding error of larger ones.
    floor = max(norms.values(), default=0) * min(0.1, tolerance**0.5)
    found = []
    for name, want in expected.items():
        got = actual.get(name)
        if got is None or want is None:
            other = want if got is None else got
            if other is not None and (not none_is_zeros or other.any()):
                words = "nonzero" if other.any() else "zeros"
                found.append(f"{name} is None, not {words}" if got is None else f"{name} is {words}, not None")
        elif (got.shape, got.dtype) != (want.shape, want.dtype):
            found.append(f"{name} is {got.dtype} {list(got.shape)}, not {want.dtype} {list(want.shape)}")
        elif not (error := float((got.double() - want.double()).norm())) <= tolerance * max(norms[name], floor):
            found.append(f"{name} is off by {error:.3g} in a norm of {norms[name]:.3g}")
    return "; ".join(found)
