"""Whatever is done to recorded logits, before or after their loss, gives eager's result."""

import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support import check, counts, eager, grads, reasons
from support.language_models import CLASSES, flat
from support.logit_losses import LOSSES, Logits, entropy, picked
from torch.utils.checkpoint import checkpoint

import lazybwd
from lazybwd._torch.eager.engine import gradients_between

pytestmark = pytest.mark.usefixtures("small_heads")


def changed_between(model, z, y):
    earlier = z.log_softmax(-1)
    z[..., 0] = -30
    z /= 2
    (flat(z, y) - picked(earlier, y).mean()).backward()


def changed_through_a_view(model, z, y):
    other = z.view(-1, CLASSES)
    z[:, 1:].mul_(3)
    (flat(z, y) + other.logsumexp(1).mean()).backward()


def changed_without_a_history(model, z, y):
    z.detach().mul_(2)
    scaled = z * 3
    with torch.no_grad():
        scaled.add_(y[..., None] * torch.linspace(0, 0.1, CLASSES))
    (flat(z, y) + flat(scaled, y)).backward()


def changed_after_the_loss(model, z, y):
    loss = flat(z, y) + entropy(z).square().mean()
    z.retain_grad()
    z.data.zero_()
    loss.backward()
    return z.grad


def operands_refilled(model, z, y):
    labels, heat, shift = y.clone(), torch.tensor(2.0), torch.randn(CLASSES)
    cooled = (z.detach() + shift) / heat
    best, by_row = picked(cooled, labels), picked(z + shift, labels + 0)
    for operand in (labels, heat, shift):
        operand.zero_()
    by_row.square().sum().backward()
    return best, cooled.logsumexp(-1), cooled


def hooked_in_between(model, z, y):
    scores = (z / 2).log_softmax(-1)
    loss = picked(scores, y).sum() + flat(z, y)
    scores.register_hook(lambda gradient: gradient * 3)
    del scores
    loss.backward()


def hooked_at_a_node(model, z, y):
    loss = flat(scaled := z * 2, y)
    scaled.grad_fn.register_hook(lambda inputs, _: (inputs[0].clamp_min(0), None))
    loss.backward()


def hooked_and_unhooked(model, z, y):
    loss = flat(z, y)
    z.register_hook(torch.neg).remove()
    loss.backward()


def asked_for(model, z, y):
    shifted = z[:, :-1]
    return torch.autograd.grad(entropy(shifted).square().sum(), [shifted, model.head.bias])


def only_some_gradients(model, z, y):
    heat = torch.tensor(2.0, requires_grad=True)
    loss = flat(z / heat, y) + entropy(z).square().mean()
    return [torch.autograd.grad(loss, each, retain_graph=True) for each in (heat, model.head.bias, model.body.bias)]


def retained(model, z, y):
    loss = flat(z, y) + z.logsumexp(-1).square().mean()
    loss.backward(retain_graph=True)
    (loss * 2).backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def joined_by_a_whole_loss(model, z, y):
    (flat(z, y) + entropy(z).square().mean() + z.mean((0, 1)).square().sum()).backward()


def second_order(model, z, y):
    (slope,) = torch.autograd.grad(entropy(z).sum() + flat(z, y), model.body.weight, create_graph=True)
    slope.square().sum().backward()


def batched_tangents(model, z, y):
    return torch.autograd.grad(entropy(z).sum(1), model.head.bias, torch.eye(len(z)), is_grads_batched=True)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits * 2

    @staticmethod
    def backward(ctx, tangent):
        return -tangent


def through_a_custom_function(model, z, y):
    flat(Reversed.apply(z).float() / 2, y).backward()


def as_a_new_leaf(model, z, y):
    flat(leaf := z.detach().requires_grad_(), y).backward()
    z.backward(leaf.grad)


def under_no_grad(model, z, y):
    with torch.no_grad():
        target, last = z.softmax(-1), z[:, -1]
    (target * (z / 2).log_softmax(-1)).sum(-1).mean().backward()
    return last.logsumexp(-1).detach()


def with_noise(model, z, y):
    (flat(F.dropout(z, 0.5), y) + flat(z + torch.randn_like(z), y)).backward()
    return torch.rand(3)


def offloaded(model, z, y):
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor):
        loss = LOSSES["entropy"](z, None, y)
    loss.backward()


def checkpointed(model, z, y):
    sum(checkpoint(flat, z, y, use_reentrant=reentrant) for reentrant in (False, True)).backward()


def with_a_subclass(model, z, y):
    class Marked(torch.Tensor):
        pass

    flat(z * torch.ones(CLASSES).as_subclass(Marked), y).backward()


def with_no_label(model, z, y):
    loss = flat(z, torch.full_like(y, -100))
    (loss + flat(z, torch.full_like(y, -100), reduction="sum") / 0).backward()
    return loss.nan_to_num(7)


def with_one_row(model, z, y):
    heat = torch.tensor(2.0, requires_grad=True)
    ((z[1, 2] / heat).logsumexp(0) + z[2:, 3].logsumexp(-1).square().sum()).backward()
    return heat.grad


def with_no_rows(model, z, y):
    (z[y < 0].logsumexp(-1).sum() + z[:, :0].sum() + flat(z, y)).backward()


def mistaken(model, z, y):
    for mistake, error in [
        (lambda: flat(z, y + CLASSES), IndexError),
        (lambda: picked(z, y + CLASSES), RuntimeError),
        (lambda: z + torch.ones(3), RuntimeError),
        (lambda: z.sum(5), IndexError),
    ]:
        with pytest.raises(error):
            mistake()


def checked_for_nans(model, z, y):
    return z.isnan().any(), torch.isfinite(z).all(), torch.where(z.isinf()), z[~z.isnan()].sum().detach()


def statistics(model, z, y):
    z = z.detach()
    found = z.max(), z.min(-1, keepdim=True), z.mT.argmin(1), z.amin((0, 2)), z.mean(), z.sum((-1, 0), keepdim=True)
    return found, z.topk(3, largest=False), z.logsumexp((0, 1, 2)), torch.take_along_dim(z, y[..., None], 2), z.argmax()


STAYS_LAZY = [hooked_and_unhooked, only_some_gradients, retained, offloaded, with_no_label, with_one_row]
OTHERS = [changed_between, changed_through_a_view, changed_without_a_history, changed_after_the_loss, operands_refilled]
OTHERS += [hooked_in_between, hooked_at_a_node, asked_for, joined_by_a_whole_loss, second_order, batched_tangents]
OTHERS += [through_a_custom_function, as_a_new_leaf, under_no_grad, with_noise, checkpointed, with_a_subclass]
OTHERS += [with_no_rows, mistaken, checked_for_nans, statistics]


@pytest.mark.parametrize("event", STAYS_LAZY + OTHERS)
@pytest.mark.limit("Losses that need whole logits")
def test_an_event_gives_eagers_result(debug, event):
    def program(compile):
        model, ids = Logits(), Logits().batch()
        forward = compile(model)
        flat(forward(ids), ids).backward()
        return event(model, forward(ids), ids), grads(model)

    check(program, debug, 1e-4)
    assert counts("deferred_forwards") == [2] and (event in OTHERS or not reasons("not_deferred"))


def test_a_teacher_may_be_updated_before_the_backward(debug):
    def program(compile):
        model, teacher, ids = Logits(), Logits(), Logits().batch()
        with torch.no_grad():
            target = compile(teacher)(ids).softmax(-1)
        losses = (target * compile(model)(ids).log_softmax(-1)).sum(-1)
        teacher.head.weight.data.normal_()
        losses.square().mean().backward()
        return grads(model)

    check(program, debug, 1e-4)
    assert counts("deferred_computed") == [0]


def test_a_change_to_the_weight_before_the_backward_is_eagers_error(debug):
    model, ids = Logits(), Logits().batch()
    loss = flat(debug(model)(ids), ids)
    model.head.weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    "select",
    [
        lambda z, y: z.gather(-1, y[..., None]),
        lambda z, y: z[torch.arange(len(z))[:, None], torch.arange(z.shape[1]), y][..., None],
        lambda z, y: z.amax(-1, keepdim=True),
        lambda z, y: z.topk(3).values[..., -1:],
    ],
    ids=["gather", "index", "amax", "topk"],
)
def test_an_element_that_chunks_have_picked_equals_itself_in_the_whole_logits(debug, select):
    """A rank counts the logits above the label's. In bfloat16, a kernel and a read round in different places."""
    model, ids = Logits().bfloat16(), Logits().batch()
    with torch.no_grad():
        logits = debug(model)(ids) / 0.3
        element = select(logits, ids)
    assert counts("deferred_computed") == [0] and (logits == element).any(-1).all()


@pytest.mark.parametrize("loss", ["masked labels", "preferred"])
def test_a_nan_in_a_row_that_the_loss_ignores_spreads_as_in_eager(debug, loss):
    def program(compile):
        model, ids = Logits(), Logits().batch().clamp_min(1)
        model.embed.weight.data[0], ids[1, 2] = torch.nan, 0
        LOSSES[loss](compile(model)(ids), torch.zeros(*ids.shape, CLASSES), ids).backward()
        return [each.nan_to_num(7) for each in grads(model)]

    check(program, debug, 1e-4)


def test_the_report_names_the_operator_that_made_them_whole_with_its_line(debug):
    model, ids = Logits(), Logits().batch()
    logits = debug(model)(ids)
    logits.cumsum(-1), (line := sys._getframe().f_lineno)
    assert f"Not lazy, because cumsum at {__file__}:{line} needs them whole" in lazybwd.explain().details()
    debug(model)(ids).softmax(1)
    assert f"softmax at {__file__}:{line + 2} is not over the classes" in reasons("not_chunked")


def test_a_hook_at_every_step_makes_them_plain(debug):
    model, ids = Logits(), Logits().batch()
    forward = debug(model)
    for _ in range(4):
        loss = flat(logits := forward(ids), ids)
        logits.retain_grad()
        loss.backward()
    assert type(logits) is torch.Tensor and "a hook" in reasons("not_deferred")


def test_the_option_switches_the_chunks_off(debug):
    model, ids = Logits(), Logits().batch()
    flat(debug(model, options={"chunk_loss": False})(ids), ids).backward()
    assert counts("chunked_forwards", "deferred_computed") == [0, 1] and "chunk_loss is off" in reasons("not_deferred")


def test_a_kernel_that_does_not_compile_is_a_fallback(debug, monkeypatch):
    monkeypatch.setattr("lazybwd.logits.chunked.kernel.Kernel.is_ready", lambda *_: False)
    monkeypatch.setattr("lazybwd.logits.chunked.kernel.Kernel.prepare", None)
    model, ids = Logits(), Logits().batch()
    with pytest.warns(lazybwd.FallbackWarning, match="run uncompiled.*NoneType"):
        torch.testing.assert_close(flat(debug(model)(ids), ids), flat(model(ids), ids))


@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize("divisor", [None, 1, 4])
def test_deepspeeds_hooks_leave_the_chunks_alone_unless_they_change_the_gradient(debug, divisor, is_inside):
    def program(compile):
        model, ids, engine = Logits(), Logits().batch(), SimpleNamespace(has_begun=False)

        def backward_hook(gradient):
            engine.has_begun = True
            return gradient if divisor is None else gradient / divisor

        backward_hook.__module__ = "deepspeed.runtime.utils"
        outputs = compile(lambda: (z := model(ids), flat(z, ids))[: 1 + is_inside])()
        for output in outputs:
            output.register_hook(backward_hook)
        loss = outputs[1] if is_inside else flat(outputs[0], ids)
        assert not engine.has_begun
        loss.backward()
        assert engine.has_begun and (compile is eager or bool(long_ways) == (divisor == 4))
        return grads(model)

    long_ways = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "lazybwd._torch.eager.engine.gradients_between",
            lambda *args: long_ways.append(1) or gradients_between(*args),
        )
        check(program, debug, 1e-4)
