"""A user's functions and custom operators. Most have the name of one of PyTorch's, and compute something else."""

import torch
import torch.nn.functional as F

OPERATORS = torch.ops.lazybwd_fuzz


@torch.compiler.allow_in_graph
def linear(x, weight):
    return 4 * F.linear(F.normalize(x), F.normalize(weight))


@torch.compiler.allow_in_graph
def cross_entropy(logits, labels):
    return F.cross_entropy(logits / 2, labels)


@torch.compiler.allow_in_graph
def mul(x, factor):
    return x.sin() * factor


@torch.compiler.allow_in_graph
def mean(x):
    return x.square().mean() / 4


torch.library.define("lazybwd_fuzz::linear", "(Tensor x, Tensor weight) -> Tensor")
torch.library.impl("lazybwd_fuzz::linear", "CompositeImplicitAutograd", lambda x, weight: x.sin() @ weight)


def opaque_sine(name):
    operator = torch.library.custom_op(
        f"lazybwd_fuzz::{name}", lambda x: x.sin().contiguous(), mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    operator.register_fake(lambda x: x.new_empty(x.shape))
    operator.register_autograd(
        lambda ctx, tangent: tangent * ctx.saved_tensors[0].cos(),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    return getattr(OPERATORS, name)


NAMES = ("sine", "tanh", "clone", "view", "sum", "as_strided", "_assert_finite", "ones_like", "inductor_random")
CURVES = {name: opaque_sine(name) for name in NAMES}
