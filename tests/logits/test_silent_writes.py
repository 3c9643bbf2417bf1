"""A head's weight or hidden state is changed between the forward and the backward, and no version moves."""

import pytest
import torch
import torch.nn.functional as F
from support import check, leaf
from support.language_models import CLASSES, WIDTH

pytestmark = pytest.mark.usefixtures("small_heads")

ROWS = 1100
WRITES = [
    lambda data: data[3, 2].add_(1e-3),
    lambda data: data[-1, -1].zero_(),
    lambda data: data.neg_(),
    lambda data: data.copy_(data.roll(1, 0)),
]


def head(compile, reduction="mean", rows=40):
    inputs, labels = (leaf(rows, WIDTH), leaf(CLASSES, WIDTH)), torch.randint(CLASSES, (rows,))
    forward = compile(lambda hidden, weight: F.cross_entropy(F.linear(hidden, weight), labels, reduction=reduction))
    return inputs, lambda: forward(*inputs).sum()


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.limit("An unversioned write to a head's inputs")
def test_a_write_to_what_eager_would_multiply_is_refused_by_name(debug, reduction):
    inputs, forward = head(debug, reduction, ROWS)
    for tensor, name in zip(inputs, ("hidden state", "weight")):
        for write in WRITES:
            loss = forward()
            write(tensor.data)
            with pytest.raises(RuntimeError, match=f"lazybwd.*its {name} has been changed"):
                loss.backward()


def test_a_hidden_state_that_is_returned_is_checked_too(debug):
    weight, labels = leaf(CLASSES, WIDTH), torch.randint(CLASSES, (40,))
    hidden, loss = debug(lambda x: (hidden := x.sin(), F.cross_entropy(hidden @ weight.t(), labels)))(leaf(40, WIDTH))
    hidden.data.add_(1)
    with pytest.raises(RuntimeError, match="its hidden state has been changed"):
        loss.backward()


@pytest.mark.parametrize("changed", [0, 1])
def test_a_gradient_that_eager_takes_without_the_changed_tensor_is_eagers(debug, changed):
    def program(compile):
        inputs, forward = head(compile)
        loss = forward()
        inputs[changed].data.neg_()
        return torch.autograd.grad(loss, inputs[changed])

    check(program, debug)


@pytest.mark.parametrize(
    "copying",
    [
        lambda: torch.autocast("cpu", torch.bfloat16),
        lambda: torch.autograd.graph.saved_tensors_hooks(
            lambda saved: saved.half() if saved.dtype is torch.float32 else saved,
            lambda held: held.float() if held.dtype is torch.float16 else held,
        ),
    ],
    ids=["autocast", "hooks that compress"],
)
def test_early_gradients_are_those_of_the_forwards_weight(debug, copying):
    """Where eager saves a copy of it."""

    def program(compile):
        inputs, forward = head(compile)
        with copying():
            loss = forward()
        inputs[1].data.zero_()
        return torch.autograd.grad(loss, inputs)

    check(program, debug, 3e-3)


def test_a_weight_whose_data_is_replaced_before_the_loss_gives_eagers_loss(debug):
    def region(hidden, weight, labels):
        logits = F.linear(hidden.sin(), weight)
        weight.data = weight * 2
        return F.cross_entropy(logits, labels)

    hidden, weight, labels = torch.randn(40, WIDTH), torch.randn(CLASSES, WIDTH), torch.randint(CLASSES, (40,))
    with torch.no_grad():
        got, want = (run(hidden, torch.nn.Parameter(weight.clone()), labels) for run in (debug(region), region))
    torch.testing.assert_close(got, want)
