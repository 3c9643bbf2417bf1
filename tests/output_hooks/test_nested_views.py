"""An output that is a view gets the gradient of another output that is a view of it."""

import pytest
import torch
import torch.nn.functional as F
from support import check, leaf

REGIONS = {
    "of a returned base": lambda x: ((b := (a := x.sin())[1:]), b[:, 0], a),
    "of a hidden base": lambda x: ((b := x.sin().t()), b[1:]),
    "of an input": lambda x: ((b := x[1:]), b.t(), x.exp()),
    "a linear layer's first token": lambda x: ((b := F.linear(x.view(2, 2, 4), x, x[0])), b[:, 0]),
    "that feeds an output": lambda x: ((b := (a := x.sin())[:3]), (c := b[:2]), c.exp(), a),
    "three deep, out of order": lambda x: ((b := x.sin()[:3]), (d := (c := b.t())[1]), c, d.exp()),
    "the same view twice": lambda x: ((b := x.sin()[:3]), b.contiguous()),
    "a view of the same shape": lambda x: ((b := x.sin()[:3]), b.view_as(b)),
    "an expanded one of it": lambda x: ((b := x.sin()[0]), b.expand(3, 4)),
}


def watched(region, compile, hooked=(0,), **keywords):
    x, found = leaf(4, 4), []
    outputs = compile(region, **keywords)(x)
    for index in hooked:
        outputs[index].register_hook(lambda gradient: found.append(gradient.clone()) or gradient.clamp(min=0))
    outputs[1].retain_grad()
    sum((each * torch.randn(each.shape)).sum() for each in outputs).backward()
    return found, outputs[1].grad, x.grad


@pytest.mark.parametrize("hooked", [(0,), (1,), (0, 1)])
@pytest.mark.parametrize("region", REGIONS)
def test_hooks_see_and_change_eagers_gradients(debug, region, hooked):
    check(lambda compile: watched(REGIONS[region], compile, hooked), debug)


def test_it_does_so_with_padded_strides_and_dynamic_sizes(inductor):
    check(lambda compile: watched(REGIONS["that feeds an output"], compile, dynamic=True), inductor)


def test_it_does_so_if_the_region_only_takes_views(debug):
    check(lambda compile: watched(lambda x: ((b := x[1:]), b.t()), compile), debug, reaches_backward=False)


@pytest.mark.parametrize(
    "region",
    [
        lambda x: ((b := x.sin()[0].expand(3, 4)), b[1]),
        lambda x: ((b := torch.view_as_complex(x.sin().view(8, 2))).real, b)[::-1],
    ],
    ids=["overlapping elements", "another dtype"],
)
@pytest.mark.limit("A hooked output that cannot be separated")
def test_where_an_address_does_not_tell_a_hook_is_refused(debug, region):
    def program(compile, watch=lambda _: None):
        x = leaf(4, 4)
        parent, view = compile(region)(x)
        watch(parent)
        return torch.autograd.grad(parent.abs().sum() + view.sum(), x)

    check(program, debug)
    for watch in (torch.Tensor.retain_grad, lambda parent: parent.register_hook(torch.neg)):
        with pytest.raises(RuntimeError, match="Take the second view outside"):
            program(debug, watch)
