"""The ways to change a tensor between a forward and its backward. To add one, add an entry to `WRITES`."""

import torch


def other_values(tensor):
    """The same elements in other places, so that a variance stays positive and an index stays in range."""
    values = tensor.detach()
    return values + 1 if values.numel() == 1 else values.flatten().roll(5).view(values.shape)


def in_place(tensor):
    tensor.detach().copy_(other_values(tensor))


def recorded_by_autograd(tensor):
    """This gives a computed tensor another history, as an in-place residual connection does."""
    if (tensor if tensor._base is None else tensor._base).grad_fn and tensor.grad_fn:
        tensor.mul_(-1.5)
    else:
        in_place(tensor)


def through_data(tensor):
    tensor.data.copy_(other_values(tensor))


def through_numpy(tensor):
    dtype = torch.int16 if tensor.dtype == torch.bfloat16 else tensor.dtype  # NumPy has no bfloat16.
    tensor.detach().view(dtype).numpy()[...] = other_values(tensor).view(dtype).numpy()


def fused_optimiser(tensor):
    """The gradient is made up, so that a contender's wrong gradient cannot spoil its later steps."""
    if not (tensor.is_floating_point() and tensor.is_contiguous()):
        return through_data(tensor)
    alias = tensor.detach()
    alias.grad = alias - other_values(tensor)
    torch.optim.SGD([alias], lr=1, fused=True).step()


def shuffled(tensor):
    """No sum of its values changes."""
    if tensor.dim() and len(tensor) > 1:
        tensor.data.copy_(tensor.detach().flip(0))
    else:
        through_data(tensor)


WRITES = {
    write.__name__: write
    for write in (in_place, recorded_by_autograd, through_data, through_numpy, fused_optimiser, shuffled)
}
