"""The layers that regions are made of. To add one, write a function under `@layer`.

A layer takes a matrix and returns a new one of the same shape. It has a parameter, so its result needs a gradient.
"""

import collections
from collections.abc import Callable
from typing import NamedTuple

import fuzz_namesakes as users
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

PARAMETERS = {
    "weight": lambda width: torch.randn(width, width) / width**0.5,
    "bias": lambda width: torch.randn(width) / 2,
    "gain": lambda width: torch.rand(width) + 0.5,
    "kernel": lambda width: torch.randn(4, 4, 3) / 3,
    "positions": lambda width: torch.randn(640, width),
    "classes": lambda width: torch.randn(4 * width + 3, width) / width**0.5,
    "prior": lambda width: torch.randn(4 * width + 3) / 2,
}
BUFFERS = {
    "teacher": PARAMETERS["weight"],
    "mean": PARAMETERS["bias"],
    "spread": PARAMETERS["gain"],
    "table": PARAMETERS["positions"],
    "frozen_classes": PARAMETERS["classes"],
    "queue": PARAMETERS["weight"],
    "direction": PARAMETERS["bias"],
}


class LayerKind(NamedTuple):
    function: Callable
    tensors: tuple[str, ...]
    """Names from `PARAMETERS` and `BUFFERS`, or "tied" for the one matrix that the whole model shares."""
    repeatable: bool
    """False if a second run would change a buffer again or give another result. Such a layer is never checkpointed."""


LAYERS = {}
HEADS = {
    "tied_logits": LayerKind(lambda p, x: x @ p.tied.t(), ("tied",), True),
    "wide": LayerKind(lambda p, x: F.linear(x, p.classes, p.prior), ("classes", "prior"), True),
    "wide_matmul": LayerKind(lambda p, x: x @ p.classes.t(), ("classes",), True),
    "wide_then_bias": LayerKind(lambda p, x: F.linear(x, p.classes) + p.prior, ("classes", "prior"), True),
    "wide_sequences": LayerKind(lambda p, x: F.linear(x.unflatten(0, (4, -1)), p.classes), ("classes",), True),
    "wide_frozen": LayerKind(lambda p, x: F.linear(x, p.frozen_classes, p.prior), ("frozen_classes", "prior"), True),
}
"""Only a head has one of these, so its result may have any shape."""
USERS_LINEARS = {
    "function_called_linear": LayerKind(lambda p, x: users.linear(x, p.weight), ("weight",), True),
    "operator_called_linear": LayerKind(lambda p, x: users.OPERATORS.linear(x, p.weight), ("weight",), True),
}
USERS_LAYERS = USERS_LINEARS | {
    f"operator_called_{name}": LayerKind(lambda p, x, curve=curve: curve(x * p.gain), ("gain",), True)
    for name, curve in users.CURVES.items()
}
"""They take the place of other layers, so that a new one changes no seed that has none."""


def layer(*tensors, repeatable=True):
    def register(function):
        LAYERS[function.__name__] = LayerKind(function, tensors, repeatable)
        return function

    return register


class Layer(nn.Module):
    def __init__(self, kind, index, width, tied):
        super().__init__()
        self.function, tensors, _ = (LAYERS | USERS_LAYERS | HEADS)[kind]
        self.index = index
        for name in tensors:
            if name in BUFFERS:
                self.register_buffer(name, BUFFERS[name](width))
            else:
                self.register_parameter(name, tied if name == "tied" else nn.Parameter(PARAMETERS[name](width)))

    def forward(self, x):
        return self.function(self, x)


@layer("weight", "bias")
def linear(p, x):
    return F.linear(x, p.weight, p.bias)


@layer("weight", "bias", "gain")
def mlp(p, x):
    return F.gelu(F.linear(x, p.weight, p.bias)).tanh() * p.gain + x


@layer("bias", "gain")
def pointwise(p, x):
    return (x + p.bias).sin() * p.gain


@layer("gain", "bias")
def layer_norm(p, x):
    return F.layer_norm(x, x.shape[1:], p.gain, p.bias)


@layer("weight")
def softmax(p, x):
    return (x @ p.weight).softmax(1) * 8


@layer("weight")
def attention(p, x):
    keys = x[None, None, :8]
    return F.scaled_dot_product_attention((x @ p.weight)[None, None], keys, keys)[0, 0] + x


@layer("kernel")
def convolution(p, x):
    return F.conv1d(x.unflatten(1, (4, -1)), p.kernel, padding=1).flatten(1).sigmoid()


@layer("weight", "bias")
def full_precision(p, x):
    with torch.autocast("cpu", enabled=False):
        return F.linear(x.to(p.weight.dtype), p.weight, p.bias).tanh()


@layer("tied")
def tied(p, x):
    return (x @ p.tied.t()).tanh()


@layer("gain")
def views(p, x):
    left, right = (x * p.gain).chunk(2, 1)
    return torch.cat([right.t().sigmoid().t(), left * x[:, ::2].cos()], 1)


@layer("weight", "bias")
def in_place(p, x):
    return F.linear(x, p.weight).add_(p.bias).tanh_()


@layer("gain")
def in_place_on_a_view(p, x):
    y = x * p.gain
    y[:, ::2].mul_(0.5)
    y[0] = 0
    return y


@layer("weight")
def dropout(p, x):
    return F.dropout(x @ p.weight, 0.25).sin()


@layer("gain")
def drop_path(p, x):
    return x + (x * p.gain).tanh() * x.new_empty(x.shape[0], 1).bernoulli_(0.5)


@layer("weight", "bias", "teacher")
def distillation(p, x):
    with torch.no_grad():
        target = F.linear(x, p.teacher).tanh()
    return (F.linear(x, p.weight, p.bias).tanh() - target).square()


@layer("gain", "mean", "spread")
def standardise(p, x):
    return (x - p.mean) * p.gain * p.spread.rsqrt()


@layer("gain", "table")
def fixed_positions(p, x):
    return (x + p.table[: x.shape[0]]).tanh() * p.gain


@layer("positions")
def learned_positions(p, x):
    return (x + p.positions[: x.shape[0]]).sin()


@layer("gain", "table")
def cloned_rows(p, x):
    return x + (p.table[:2].clone() * p.gain).sin().sum(0)


@layer("gain", "bias", "mean", "spread", repeatable=False)
def batch_norm(p, x):
    return F.batch_norm(x, p.mean, p.spread, p.gain, p.bias, training=True)


@layer("gain", "mean", repeatable=False)
def running_centre(p, x):
    y = (x - p.mean).tanh() * p.gain
    p.mean.lerp_(x.detach().mean(0).to(p.mean.dtype), 0.25)
    return y


@layer("gain", "queue", repeatable=False)
def queue(p, x):
    y = ((x * p.gain) @ p.queue.clone()).tanh()
    p.queue[:4] = y[:4].detach() / 8
    return y


@layer("weight", "direction", repeatable=False)
def spectral_norm(p, x):
    with torch.no_grad():
        p.direction.copy_(F.normalize(p.weight.t() @ (p.weight @ p.direction), dim=0))
    return x @ (p.weight / (p.weight @ p.direction.clone()).norm())


class SavesInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, tangent):
        return tangent * ctx.saved_tensors[0].cos()


class SavesOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = x.tanh()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, tangent):
        return tangent * (1 - ctx.saved_tensors[0].square())


class Reverse(torch.autograd.Function):
    """Its backward is not its forward's derivative, so differentiating the forward gives a wrong gradient."""

    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, tangent):
        return tangent * -0.5


class Gates(torch.autograd.Function):
    """It has two outputs, and gets zeros for the one that is unused."""

    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x, gain)
        return x * gain, x + gain

    @staticmethod
    def backward(ctx, product, total):
        x, gain = ctx.saved_tensors
        return product * gain + total, (product * x + total).sum(0)


@layer("gain")
def function_with_an_unused_output(p, x):
    return Gates.apply(x, p.gain)[0].tanh()


@layer("bias")
def function_saving_its_input(p, x):
    return SavesInput.apply(x + p.bias)


@layer("weight")
def function_saving_its_output(p, x):
    return SavesOutput.apply(x @ p.weight)


@layer("gain")
def gradient_reversal(p, x):
    return Reverse.apply(x).tanh() * p.gain


noise_calls = collections.Counter()
"""The state of `own_noise`'s generator, for each layer. Clearing it makes every contender draw the same numbers."""


@torch.library.custom_op("lazybwd_fuzz::own_noise", mutates_args=())
def own_noise(like: torch.Tensor, index: int) -> torch.Tensor:
    noise_calls[index] += 1
    return torch.from_numpy(np.random.default_rng([index, noise_calls[index]]).random(like.shape)).to(like.dtype)


own_noise.register_fake(lambda like, index: like.new_empty(like.shape))


@layer("gain", repeatable=False)
def opaque_noise(p, x):
    return (x * p.gain * own_noise(x.detach(), p.index)).sin()
