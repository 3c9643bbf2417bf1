"""Past `max_variants`, one variant serves every subset of outputs and gradients, with eager's values and None."""

import functools
import itertools
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import PassesNone, assert_same, check, counts, leaf
from support.reports import plans
from support.stand_ins.graph_trees import graph_trees
from support.views import LAYOUTS
from torch.testing._internal.two_tensor import TwoTensor

from lazybwd.compiler import plan
from lazybwd.dispatch import Dispatcher

ONLY_GENERAL = {"max_variants": 1}


class Affine(torch.autograd.Function):
    """Zeros in do not give zeros out."""

    @staticmethod
    def forward(ctx, x, y):
        return x * 2, y * 3

    @staticmethod
    def backward(ctx, first, second):
        return first + 1, second.exp()


class Auxiliary(torch.autograd.Function):
    """Its second gradient needs no tangent."""

    @staticmethod
    def forward(ctx, x, loss):
        return x * 1

    @staticmethod
    def backward(ctx, tangent):
        return tangent, torch.ones(())


def steep(x):
    """Its slope is infinite, so a tangent of zeros gives NaN."""
    return (x - x.detach()).sqrt()


def in_a_tree(x, y):
    left, right = x.sin(), (x * y).cos()
    return left * 2, steep(left), steep(right), right @ y.t()


def through_views(x, y):
    first, second = (x * y).chunk(2, 1)
    return steep(first).t(), second.exp(), steep(y.t() * 2).sum(0), steep(torch.cat([x, y]))[1:] * 2


def with_a_mutation(x, y):
    hidden = x.clone()
    hidden[0] = steep(y[1])
    return hidden.tanh(), x.exp()[:, 1], y.cos()


REGIONS = {
    "a tree": in_a_tree,
    "views": through_views,
    "a mutation": with_a_mutation,
    "custom Functions": lambda x, y: (x.sin(), *Affine.apply(x, y), Auxiliary.apply(x, (y * y).sum())),
    "ignored tangents": lambda x, y: (x.floor(), y.sign() + x, steep(x)),
    "several results": lambda x, y: (*torch.std_mean(x * 0, 0), *torch._foreach_sin([x, y])),
    "a convolution": lambda x, y: (steep(F.conv1d(x[:, None], y[:, None, :3])), x * 2, y * 2),
    "a branch": lambda x, y: (steep(torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))), x * y),
    "other dtypes": lambda x, y: (steep(x.double()), torch.complex(x, y).exp(), steep(y.bfloat16()), x * y),
}


def subsets(values):
    return [chosen for size in range(len(values)) for chosen in itertools.combinations(values, size + 1)]


def finite(gradients):
    """Where a steep output is used, eager's gradient is infinite or NaN. Which of the two may depend on fusion."""
    return [each if each is None else each.nan_to_num(1e9, 1e9, 1e9) for each in gradients]


def every_subset(region, sizes=((4, 6),), make=leaf, **keywords):
    def program(compile):
        fn, found = compile(region, options=ONLY_GENERAL, **keywords), []
        for size in sizes:
            inputs = make(*size), make(*size)
            for used, wanted in itertools.product(subsets(range(len(fn(*inputs)))), subsets(inputs)):
                outputs = fn(*inputs)
                tangents = [torch.ones_like(outputs[index]) * (index + 1) for index in used]
                found += finite(torch.autograd.grad([outputs[i] for i in used], wanted, tangents, allow_unused=True))
        return found

    return program


@pytest.mark.parametrize("region", REGIONS)
def test_every_subset_gets_eagers_gradients(debug, region):
    check(every_subset(REGIONS[region]), debug)
    assert counts("variants", "fallbacks") == [1, 0]


def test_every_subset_at_every_size(both):
    check(every_subset(in_a_tree, sizes=[(4, 6), (5, 3)], dynamic=True), both, 1e-4)
    assert counts("variants", "fallbacks") == [1, 0]


def test_an_unused_output_whose_size_depends_on_data(debug):
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        check(every_subset(lambda x, y: (steep(x[x > 0]), x * y), sizes=[(4, 6)] * 2), debug)
    assert counts("variants", "fallbacks") == [1, 0]


def test_every_subset_of_subclass_outputs(debug):
    def program(compile):
        run = every_subset(
            in_a_tree, make=lambda *size: TwoTensor(torch.randn(size), torch.randn(size)).requires_grad_()
        )
        return [each if each is None else (each.a, each.b) for each in run(compile)]

    check(program, debug)
    assert counts("variants", "fallbacks") == [1, 0]


def test_tangents_of_any_layout_are_copied_for_it(debug):
    def program(compile):
        fn, x = compile(lambda x: (x.view(-1).sin().view(4, 5), x.exp()), options=ONLY_GENERAL), leaf(4, 5)
        return [torch.autograd.grad(fn(x)[used], x, make(4, 5)) for used in (0, 1) for make in LAYOUTS]

    check(program, debug)
    assert counts("copies")[0] > 0
    assert [each.endswith("or none") for each in plans()[0]["variants"][0]["tangents"]] == [True, True]


class KeepsItsTangent(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, kept):
        ctx.save_for_backward(kept)
        return x * 2

    @staticmethod
    def backward(ctx, tangent):
        ctx.saved_tensors[0].copy_(tangent + 1)
        return tangent * 2, None


class WantsATangent(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, tangent):
        torch._assert_async(tangent.abs().sum() > 0, "only zeros")
        return tangent * 2


def test_the_backward_of_an_unused_output_changes_no_buffer(debug):
    def program(compile):
        fn, found = compile(lambda x, kept: (x.sin(), KeepsItsTangent.apply(x, kept)), options=ONLY_GENERAL), []
        for used in (0, 1):
            x, kept = leaf(3), torch.full((3,), 7.0)
            found += [torch.autograd.grad(fn(x, kept)[used].sum(), x), kept]
        return found

    check(program, debug)


def test_the_backward_of_an_unused_output_asserts_nothing(debug):
    fn, x = debug(lambda x: (x.sin(), WantsATangent.apply(x)), options=ONLY_GENERAL), leaf(3)
    assert_same(torch.autograd.grad(fn(x)[0].sum(), x)[0], x.cos())
    with pytest.raises(RuntimeError, match="only zeros"):
        fn(x)[1].backward(torch.zeros(3))


SEEN = []


@torch.library.custom_op("general_variant::note", mutates_args=())
def note(tangent: torch.Tensor) -> None:
    SEEN.append(tangent.clone())


note.register_fake(lambda tangent: None)
torch._higher_order_ops.effects._register_effectful_op(
    torch.ops.general_variant.note.default, torch._higher_order_ops.effects._EffectType.ORDERED
)


class Notes(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, tangent):
        note(tangent)
        return tangent


@pytest.mark.parametrize("outputs", [1, 2])
def test_an_effect_behind_an_unused_output_gets_zeros(debug, outputs):
    fn, x = debug(lambda x: (steep(Notes.apply(x)), x.sin())[:outputs], options=ONLY_GENERAL), leaf(3)
    SEEN.clear()
    PassesNone.apply(fn(x)[0]).sum().backward()
    assert_same((SEEN, x.grad), ([torch.zeros(3)], None))


def test_a_change_to_what_only_an_unused_output_reads_is_no_error(debug):
    fn = debug(lambda x, w: (x.sin(), w.sin(), x * 2), options={"max_variants": 2})
    x, w = leaf(3), leaf(3)
    for used in (2, 1, 0):
        fn(x, w)[used].sum().backward()
    y = fn(x, w)[0]
    w.detach().add_(1)
    with pytest.warns(UserWarning, match="runs uncompiled"):
        assert_same(torch.autograd.grad(y.sum(), x)[0], x.cos())


def test_a_new_subset_prunes_no_graph_and_is_not_remembered(debug):
    fn = debug(lambda *inputs: [each.sin() for each in inputs], options={"max_variants": 3})
    inputs, rng = [leaf(3) for _ in range(10)], random.Random(0)

    def step(used):
        outputs = fn(*inputs)
        gradients = torch.autograd.grad([outputs[i].sum() for i in used], inputs, allow_unused=True)
        assert_same(gradients, [each.cos() if i in used else None for i, each in enumerate(inputs)])

    for used in ([0], [1], [2]):
        step(used)
    with (
        mock.patch.object(plan, "prune", side_effect=AssertionError),
        mock.patch.object(Dispatcher, "_find", side_effect=AssertionError),
        mock.patch.object(Dispatcher, "_borrow", side_effect=AssertionError),
    ):
        for _ in range(3):
            step(rng.sample(range(10), 5))
        step([0])
    assert [variant["calls"] for variant in plans()[0]["variants"]] == [2, 1, 4]
    assert counts("hits", "misses", "fallbacks") == [4, 3, 0]


def test_one_cuda_graph_is_replayed_for_every_subset():
    def program(compile):
        options = {"triton.cudagraphs": True, **ONLY_GENERAL}
        fn, found = compile(lambda x: (x.sin(), steep(x), x.exp()), options=options), []
        for used in [(0,), (2,), (0, 2), (1,), (2,), (0,)]:
            x = leaf(4, 4)
            outputs = fn(x)
            found += finite(torch.autograd.grad(sum(outputs[i].sum() for i in used), x))
            del outputs
        return found

    with graph_trees() as trees:
        check(program, functools.partial(torch.compile, backend="lazybwd", fullgraph=True))
    assert trees.calls[-6:] == ["replay forward at 0", "replay backward at 1"] * 3
