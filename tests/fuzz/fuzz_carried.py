"""Hands eager's `.grad` and weights on to another run's next step, so that one wrong step spoils no later one."""

import copy


def snapshot(parameters):
    """Each `.grad`, with its strides and with the memory that it shares with the others."""
    return copy.deepcopy({name: each.grad.detach() for name, each in parameters.items() if each.grad is not None})


def follow(parameters, eager, failed):
    """A `.grad` stays the tensor that the backend left, unless the step has left other tensors than eager's."""
    for name, weight in eager.weights.items():
        parameters[name].detach().copy_(weight)
    grads = {name: each.grad for name, each in parameters.items() if each.grad is not None}
    if failed or eager.error or dense_strides(grads) != dense_strides(eager.left):
        left = copy.deepcopy(eager.left)
        for name, parameter in parameters.items():
            parameter.grad = left.get(name)
    else:
        for name, grad in grads.items():
            grad.detach().copy_(eager.left[name])


def dense_strides(grads):
    return {name: None if grad.is_sparse else grad.stride() for name, grad in grads.items()}
