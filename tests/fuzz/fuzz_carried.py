"""Hands eager's `.grad` and weights on to another run's next step, so that one wrong step spoils no later one."""

import copy


class Left:
    """Each `.grad`, with its strides, and with the memory and the version that it shares with the others."""

    def __init__(self, parameters):
        grads = {name: each.grad for name, each in parameters.items() if each.grad is not None}
        self.grads = copy.deepcopy({name: grad.detach() for name, grad in grads.items()})
        self.bases = {name: id(grad if grad._base is None else grad._base) for name, grad in grads.items()}

    def copies(self):
        found, first = {}, {}
        for name, grad in copy.deepcopy(self.grads).items():
            found[name] = first.setdefault(self.bases[name], grad).detach()
            found[name].data = grad
        return found


def follow(parameters, eager, failed):
    """A `.grad` stays the tensor that the backend left, unless the step has left other tensors than eager's."""
    for name, weight in eager.weights.items():
        parameters[name].detach().copy_(weight)
    grads = {name: each.grad for name, each in parameters.items() if each.grad is not None}
    if failed or eager.error or dense_strides(grads) != dense_strides(eager.left.grads):
        left = eager.left.copies()
        for name, parameter in parameters.items():
            parameter.grad = left.get(name)
    else:
        for name, grad in grads.items():
            grad.detach().copy_(eager.left.grads[name])


def dense_strides(grads):
    return {name: None if grad.is_sparse else grad.stride() for name, grad in grads.items()}
