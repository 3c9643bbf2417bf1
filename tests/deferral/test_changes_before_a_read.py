"""The loop may change its tensors between a forward and the read of a deferred output."""

import pytest
import torch
from deferral_support import CLASSES, STEPS, WIDTH, Encoder, batch, deferring, is_lazy, settled, train
from support import assert_same, counts, memory
from torch import nn

from lazybwd._torch.eager.announcements import ANNOUNCER
from lazybwd.deferral.history import READ_WINDOW

WEIGHT = 4 * WIDTH * CLASSES


@pytest.fixture
def large_weights(monkeypatch):
    """The head's weight is left where it lies, as one of a real model is."""
    monkeypatch.setattr("lazybwd.planning.worth.COPIED_WEIGHTS", 0)


def unrelated_backward():
    torch.ones((), requires_grad=True).backward()


def step_fused(model):
    model.head.weight.grad = torch.ones_like(model.head.weight)
    torch.optim.AdamW([model.head.weight], lr=1, fused=True).step()


def rebind(model):
    model.head.weight.data = model.head.weight.data * 2


def test_a_read_gives_its_own_forwards_value_after_any_announced_change(debug, large_weights):
    model, fn, x = settled(debug)
    changes = [
        lambda hidden: step_fused(model),
        lambda hidden: (hidden.sum().backward(), model.head.weight.data.mul_(2)),
        lambda hidden: (unrelated_backward(), model.head.weight.detach().numpy().fill(0.1)),
        lambda hidden: (unrelated_backward(), model.load_state_dict(Encoder().state_dict())),
        lambda hidden: rebind(model),
        lambda hidden: (x.normal_(), hidden.data.zero_(), model.head.bias.data.add_(1)),
    ]
    for change in changes:
        expected, (hidden, logits) = model(x)[1], deferring(debug, lambda: fn(x))
        change(hidden)
        assert_same(logits, expected)
        train(lambda: fn(x), READ_WINDOW)


def test_a_hook_may_change_the_weight_during_the_backward(debug, large_weights):
    model, fn, x = settled(debug)
    model.trunk.weight.register_post_accumulate_grad_hook(lambda _: model.head.weight.data.zero_() is None or None)
    expected, (hidden, logits) = model(x)[1], deferring(debug, lambda: fn(x))
    hidden.sum().backward()
    assert not model.head.weight.any()
    assert_same(logits, expected)


def test_a_write_that_nothing_announces_is_refused_by_name_however_small(debug, large_weights):
    model, fn, x = settled(debug)
    weight = model.head.weight
    writes = [
        lambda: weight.data[1001, 7].add_(1e-6),
        lambda: weight.data[-1, -1].add_(1),
        lambda: weight.data.copy_(weight.data.flip(0)),
        lambda: weight.data[:2].copy_(weight.data[:2].flip(0)),
        lambda: weight.data[5, 1:4:2].neg_(),
        lambda: (weight.detach().mul_(2), unrelated_backward()),
        lambda: weight.untyped_storage().resize_(0),
    ]
    for write in writes:
        train(lambda: fn(x), READ_WINDOW)
        logits = deferring(debug, lambda: fn(x))[1]
        write()
        for _ in range(2):
            with pytest.raises(RuntimeError, match=r"head\.weight has changed since the forward"):
                logits.sum()


def test_small_weights_are_copied_so_that_no_write_is_refused(debug):
    model, fn, x = settled(debug)
    expected, logits = model(x)[1], deferring(debug, lambda: fn(x))[1]
    model.head.weight.data.zero_()
    assert_same(logits, expected)


def test_a_large_buffer_is_copied_like_a_batch(debug, large_weights):
    model = Encoder(lambda model, hidden, x: hidden @ model.queue)
    model.register_buffer("queue", torch.randn(WIDTH, CLASSES))
    _, fn, x = settled(debug, model)
    expected, logits = model(x)[1], deferring(debug, lambda: fn(x))[1]
    model.queue.zero_()
    assert_same(logits, expected, 1e-4)


def test_a_weight_is_copied_once_and_only_for_outputs_that_are_alive_at_the_backward(debug, large_weights):
    model, fn, x = settled(debug, steps=0)

    def step(keep):
        outputs = [fn(x)[: 2 if keep else 1] for _ in range(3)]
        sum(each[0].sum() for each in outputs).backward()
        model.zero_grad()
        return [each[1:] for each in outputs]

    for _ in range(STEPS + 1):
        step(keep=False)
    assert memory(lambda: step(keep=False)).held == 0
    assert WEIGHT < memory(lambda: step(keep=True)).held < 2 * WEIGHT
    assert counts("deferred_computed") == [0]


def test_outputs_that_are_collected_over_many_steps_hold_only_their_values(debug):
    model, fn, x = settled(debug, Encoder(lambda model, hidden, x: model.head(hidden).argmax(1)), STEPS + 1)

    def collect():
        kept = []
        for _ in range(12):
            hidden, predictions = fn(x)
            kept.append(predictions)
            hidden.sum().backward()
        model.zero_grad()
        assert is_lazy(kept[0]) and not is_lazy(kept[-1])
        return kept

    assert memory(collect).held < WEIGHT / 4


def test_a_held_output_is_computed_if_its_weights_are_larger_than_its_work(debug, large_weights):
    model = Encoder(lambda model, hidden, x: model.wide(hidden.repeat(1, 16)), wide=nn.Linear(16 * WIDTH, CLASSES))
    x, fn = batch(96), debug(model)
    train(lambda: fn(x), STEPS + 1)
    hidden, logits = deferring(debug, lambda: fn(x))
    assert memory(lambda: hidden.sum().backward()).peak < model.wide.weight.nbytes / 4
    assert counts("deferred_computed") == [1]
    assert_same(logits, model(x)[1])


def test_pytorch_is_as_it_was_once_no_deferred_output_is_left(debug):
    from torch.optim.optimizer import _global_optimizer_pre_hooks

    def is_patched():
        is_wrapped = torch.autograd._engine_run_backward is not torch.autograd.graph._engine_run_backward
        assert is_wrapped == (torch.to_dlpack is not torch._C._to_dlpack)
        return is_wrapped

    _, fn, x = settled(debug)
    hidden, logits = deferring(debug, lambda: fn(x))
    assert is_patched() and _global_optimizer_pre_hooks
    hidden.sum().backward()
    assert is_patched() and not _global_optimizer_pre_hooks
    del hidden, logits
    backwards = ANNOUNCER.backwards
    unrelated_backward()
    assert not is_patched() and ANNOUNCER.backwards == backwards + 1
    with torch.no_grad():
        fn(x)
    assert is_patched()
    torch.compiler.reset()
    assert not is_patched()
