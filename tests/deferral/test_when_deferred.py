"""Which loops get deferred outputs, and which keep plain tensors."""

import functools

import pytest
import torch
from deferral_support import CLASSES, STEPS, WIDTH, Encoder, batch, deferring, is_lazy, settled, train
from support import assert_same, check, counts, grads, reasons
from support.stand_ins.graph_trees import graph_trees
from torch import nn
from torch.utils.checkpoint import checkpoint

import lazybwd
from lazybwd.deferral.history import MOST_FORWARDS, QUIET_STEPS, READS, REST_STEPS, History


def test_the_trunk_takes_the_place_of_a_later_plan(debug):
    model = Encoder(lambda model, hidden, x: model.head(hidden).sin().cos())
    settled(debug, model, 3 * STEPS)
    assert counts("plans", "deferred_forwards") == [2, 2 * STEPS]


def test_a_read_now_and_then_leaves_it_deferred_and_compiles_nothing(debug):
    model, fn, x = settled(debug, steps=0)
    for step in range(60):
        hidden, logits = fn(x)
        hidden.sum().backward()
        if step % 25 in (0, 3):
            assert_same(logits, model(x)[1])
    assert counts("deferred_forwards", "deferred_computed", "plans", "variants") == [60 - STEPS, 4, 2, 2]


def test_an_output_that_comes_to_be_read_at_every_step_is_plain_again(debug):
    _, fn, x = settled(debug)
    kinds = []
    for _ in range(2 * STEPS):
        hidden, logits = fn(x)
        hidden.sum().backward()
        kinds.append(type(logits) is torch.Tensor)
        logits.argmax()
    assert kinds == [False] * READS + [True] * (2 * STEPS - READS)


def test_of_two_heads_only_the_unread_one_is_deferred(debug):
    model = Encoder(lambda model, hidden, x: (model.head(hidden), model.other(x)), other=nn.Linear(WIDTH, CLASSES))
    fn, x = debug(model), batch()
    for _ in range(STEPS + 1):
        hidden, first, second = fn(x)
        hidden.sum().backward()
        first.argmax()
    assert (is_lazy(first), is_lazy(second), counts("deferred_forwards")) == (False, True, [1])
    assert_same(second, model(x)[2])


def test_an_output_that_goes_into_another_region_is_never_wrapped(debug):
    model, x, metric = Encoder(), batch(), debug(lambda logits: logits.argmax(1))
    fn = debug(model)
    for _ in range(STEPS):
        hidden, logits = fn(x)
        metric(logits[1:])
        assert not is_lazy(logits)
        hidden.sum().backward()
    assert counts("regions") == [2]


def test_a_frozen_teacher_skips_its_logits_beside_an_eager_student(debug):
    teacher, student, x = Encoder().requires_grad_(False), nn.Linear(WIDTH, WIDTH), batch()
    fn = debug(teacher)
    for _ in range(STEPS + 1):
        with torch.no_grad():
            target, logits = fn(x)
        (student(x) - target).square().mean().backward()
    assert (is_lazy(target), is_lazy(logits), logits.requires_grad) == (False, True, False)
    assert counts("deferred_forwards", "deferred_computed") == [1, 0]
    assert "It needs no backward, and it did not compute output 1 in 1 forward." in str(lazybwd.explain(fn))
    assert_same((target, logits), teacher(x))


def test_a_head_behind_a_graph_break_is_skipped_without_a_compile(debug):
    def tail(model, hidden, x):
        torch._dynamo.graph_break()
        return model.head(hidden)

    def program(compile):
        model, fn, x = settled(functools.partial(compile, fullgraph=False), Encoder(tail))
        deferring(compile, lambda: fn(x))[1].mean().backward()
        return grads(model)

    check(program, debug)
    assert counts("regions", "deferred_computed") == [2, 1]


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad])
def test_a_loop_without_backwards_gets_plain_tensors(debug, grad_mode):
    _, fn, x = settled(debug, steps=STEPS + 1)
    with grad_mode():
        assert not any(is_lazy(fn(x)[1]) for _ in range(2 * STEPS) if fn(x))


def test_evaluation_between_steps_is_never_deferred(debug):
    fn, x, weight = debug(Encoder()), batch(16 * 16), torch.zeros((), requires_grad=True)
    for _ in range(STEPS + 2):
        weight.sum().backward()
        with torch.no_grad():
            assert not any([is_lazy(fn(x)[1]) for _ in range(MOST_FORWARDS + 1)])  # noqa: C419


@pytest.mark.parametrize("option", ["defer_outputs", "repartition"])
def test_an_option_switches_it_off(option):
    _, fn, x = settled(lambda model: lazybwd.compile(model, backend="lazybwd_eager", **{option: False}))
    assert not is_lazy(fn(x)[1])
    assert reasons("not_deferred") == ("repartition is off" if option == "repartition" else "")


def test_nothing_is_watched_while_compiles_are_forbidden(debug):
    _, fn, x = settled(debug, steps=1)
    with torch.compiler.set_stance("fail_on_recompile"):
        train(lambda: fn(x))
        assert not is_lazy(fn(x)[1])
    train(lambda: fn(x), STEPS + 1)
    with torch.compiler.set_stance("fail_on_recompile"):
        deferring(debug, lambda: train(lambda: fn(x), 1))


def test_a_trunk_that_fails_to_compile_is_a_fallback(debug, monkeypatch):
    _, fn, x = settled(debug)
    monkeypatch.setattr("lazybwd.partition.first_plan", lambda *_: 1 / 0)
    with pytest.warns(lazybwd.FallbackWarning, match="outputs that nobody reads.*ZeroDivisionError") as caught:
        train(lambda: fn(x), 3)
    assert len(caught) == 1 and counts("fallbacks", "deferred_forwards") == [1, 0]
    assert type(fn(x)[1]) is torch.Tensor


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_with_the_form_that_its_forward_had(debug, reentrant):
    def program(compile):
        model, x = Encoder(lambda model, hidden, x: model.head(hidden).sin()), batch().requires_grad_()
        fn = compile(model)

        def forward():
            return checkpoint(fn, x, use_reentrant=reentrant)

        in_flight = forward()[0]
        train(forward, STEPS + 1)
        in_flight.sum().backward()
        hidden, logits = deferring(compile, forward)
        (hidden.mean() + logits.mean()).backward()
        return grads(model), x.grad

    check(program, debug, 1e-4)


def test_a_checkpoint_recomputes_its_trunk_for_a_vmapped_backward_through_a_hooked_output(debug):
    def program(compile):
        model, x = Encoder(lambda model, hidden, x: (model.head(hidden).tanh(), hidden.sin())), batch()
        fn = functools.partial(checkpoint, compile(model), use_reentrant=False)
        train(lambda: fn(x)[2:])
        hidden, _, used = deferring(compile, lambda: fn(x))
        hidden.register_hook(lambda gradient: gradient * 2)
        return torch.autograd.grad(used.mean(0)[:3], model.trunk.weight, torch.eye(3), is_grads_batched=True)

    check(program, debug)


def test_it_stays_off_under_a_checkpoint_that_is_not_pytorchs(debug):
    def pack_for_a_checkpoint(tensor):
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack_for_a_checkpoint, lambda tensor: tensor):
        _, fn, x = settled(debug)
        assert not is_lazy(fn(x)[1])
    assert "other than PyTorch's" in reasons("not_deferred")


def test_under_cuda_graphs_an_output_outlives_the_pool_of_its_step():
    def program(compile):
        model, fn, x = settled(compile, Encoder(lambda model, hidden, x: model.head((hidden + x).sin_())), STEPS + 3)
        hidden, logits = deferring(compile, lambda: fn(x))
        loss = hidden.square().mean()
        del hidden
        loss.backward()
        model.zero_grad()
        fn(x * 2)
        return logits.detach() + 0

    with graph_trees() as trees:
        check(program, functools.partial(torch.compile, backend="lazybwd", mode="reduce-overhead"))
    assert trees.calls[-3:] == ["replay forward at 0", "replay backward at 1", "replay forward at 0"]


def test_a_capture_of_the_users_gets_plain_tensors(debug, monkeypatch):
    _, fn, x = settled(debug, steps=STEPS + 1)
    monkeypatch.setattr("lazybwd._torch.eager.cudagraphs.is_capturing", lambda: True)
    assert not is_lazy(fn(x)[1])


def steps(history, count, tangents=0, reads=0):
    for _ in range(count):
        history.on_forward(after_a_backward=True)
        history.on_watched(history.quiet)
        history.on_tangents(tangents)
        history.on_read(reads & history.quiet, history.step)


def test_an_output_that_was_always_read_is_watched_again_ever_more_rarely():
    history, watched = History(0b1), []
    for _ in range(6 * REST_STEPS):
        steps(history, 1, reads=0b1)
        watched += [history.step] * history.quiet
    assert [step // REST_STEPS for step in watched] == [0, 0, 1, 1, 5, 5]


def test_an_output_whose_tangent_comes_every_few_steps_is_watched_only_once():
    history, watched = History(0b11), []
    for step in range(40):
        steps(history, 1, tangents=0b01 if step % 5 else 0b11)
        watched += [step] * bool(history.quiet)
    assert watched == list(range(1 + QUIET_STEPS, 6))
