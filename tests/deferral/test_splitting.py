"""What may be left out of a forward, and what has to stay in it."""

import pytest
import torch
import torch.nn.functional as F
from deferral_support import CLASSES, STEPS, WIDTH, Encoder, batch, deferring, is_lazy, settled, train
from support import check, counts, eager, grads, reasons
from torch import nn
from torch.utils.checkpoint import checkpoint

noted = []


@torch.library.custom_op("deferral_tests::note", mutates_args=())
def note(x: torch.Tensor) -> torch.Tensor:
    noted.append(1)
    return x.clone()


note.register_fake(torch.empty_like)
note.register_autograd(lambda ctx, tangent: tangent)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, tangent):
        return -tangent


def in_place_within(model, hidden, x):
    logits = model.head(hidden)
    logits[:, 0] = hidden[:, 0]
    logits += 1
    return logits.relu_()


def source_changed_afterwards(model, hidden, x):
    source = hidden * 2
    early = source + 1
    source.add_(1)
    return model.head(early), source


def partly_without_grad(model, hidden, x):
    with torch.no_grad():
        gate = model.head(x).sigmoid()
    return model.head(hidden) * gate


def reads_an_output_before_its_change(model, hidden, x):
    logits = model.head(hidden)
    early = logits + 1
    return logits.mul_(2), early


def shares_a_split(model, hidden, x):
    first, second = (hidden * 2).chunk(2, 1)
    return model.head(torch.cat([second, first], 1)), first.sum()


DEFERRED = {
    "after_a_batch_norm": lambda model, hidden, x: model.head(model.norm(hidden)),
    "after_dropout": lambda model, hidden, x: model.head(F.dropout(hidden)),
    "after_a_custom_operator": lambda model, hidden, x: model.head(note(hidden)),
    "after_a_custom_function": lambda model, hidden, x: model.head(Reverse.apply(hidden)),
    "after_spectral_norm": lambda model, hidden, x: model.head(model.spectral(hidden)),
    "checkpointed": lambda model, hidden, x: checkpoint(lambda h: model.head(h).sin(), hidden, use_reentrant=False),
    "strided": lambda model, hidden, x: model.head(hidden).t()[1::2],
    "from_a_tuple": lambda model, hidden, x: tuple(model.head(hidden).max(1)),
    "with_attention": lambda model, hidden, x: F.scaled_dot_product_attention(*[model.head(hidden)[None, None]] * 3),
    "in_place_within": in_place_within,
    "source_changed_afterwards": source_changed_afterwards,
    "partly_without_grad": partly_without_grad,
    "reads_an_output_before_its_change": reads_an_output_before_its_change,
    "shares_a_split": shares_a_split,
}


def model_with(tail):
    spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH))
    return Encoder(tail, norm=nn.BatchNorm1d(WIDTH), spectral=spectral)


@pytest.mark.parametrize("tail", DEFERRED)
def test_buffers_the_generator_and_a_late_loss_are_eagers(debug, tail):
    def program(compile):
        noted.clear()
        model, fn, x = settled(compile, model_with(DEFERRED[tail]))
        outputs = deferring(compile, lambda: fn(x))
        state = [buffer.clone() for buffer in model.buffers()], torch.rand(2), len(noted)
        assert compile is eager or (is_lazy(outputs[1]) and counts("deferred_computed") == [0])
        values = [(output.stride(), output.detach() + 0) for output in outputs]
        sum(output.square().mean() for output in outputs if output.requires_grad).backward()
        return state, values, grads(model), len(noted)

    check(program, debug, 1e-4)


def written_twice(model, hidden, x):
    logits = model.head(hidden)
    logits += 1
    return logits.relu_(), logits.sin()


def under_another_name(model, hidden, x):
    logits = model.head(hidden)
    squares = logits * logits.float()
    return logits.contiguous(), squares


def beside_its_base(model, hidden, x):
    base = model.head(hidden)
    return (view := base.t()), view.sin().t() * base


def before_and_after_a_write(model, hidden, x):
    logits = model.head(hidden)
    early, view = logits + 1, logits.t()
    logits.mul_(2)
    return logits, (model.head(x) + view.t()) * early


def within_a_checkpoint(model, hidden, x):
    first, second = checkpoint(lambda h: ((inner := model.head(h)), inner.sin()), hidden, use_reentrant=False)
    return first, second, model.head(x)


@pytest.mark.parametrize(
    "tail", [written_twice, under_another_name, beside_its_base, before_and_after_a_write, within_a_checkpoint]
)
def test_a_hook_on_an_unread_output_sees_the_gradient_of_one_that_it_feeds(debug, tail, monkeypatch):
    monkeypatch.setattr("lazybwd.planning.worth.FLOPS_PER_BYTE", 0)

    def program(compile):
        model, fn, x = settled(compile, Encoder(tail))
        _, first, second, *_ = deferring(compile, lambda: fn(x))
        stays = tail in (before_and_after_a_write, within_a_checkpoint)
        assert compile is eager or is_lazy(first) != stays
        first.register_hook(lambda gradient: gradient * 3)
        second.sum().backward()
        return first + 0, second + 0, grads(model)

    check(program, debug, 1e-3)


def test_one_operator_that_writes_to_two_outputs_runs_for_both(debug):
    @torch.no_grad()
    def tail(model, hidden, x):
        first, second = model.head(hidden), model.head(x)
        early = second + 1
        torch._foreach_mul_([first, second], 2)
        return first, second, early * second

    def program(compile):
        _, fn, x = settled(compile, Encoder(tail))
        return [each + 0 for each in deferring(compile, lambda: fn(x))]

    check(program, debug, 1e-4)


def test_inductors_random_numbers_are_those_of_the_whole_region(inductor):
    def run(defer_outputs):
        torch.manual_seed(0)
        model = model_with(DEFERRED["after_dropout"])
        _, fn, x = settled(lambda model: inductor(model, options={"defer_outputs": defer_outputs}), model)
        return fn(x)[1], torch.rand(2)

    expected, found = run(False), run(True)
    assert is_lazy(found[0]) and not is_lazy(expected[0])
    torch.testing.assert_close(found, expected)


def with_a_view(model, hidden, x):
    logits = model.head(hidden)
    return logits, logits[-1]


KEPT = {
    "draws random numbers": lambda model, hidden, x: F.dropout(model.head(hidden)),
    "custom operator": lambda model, hidden, x: note(model.head(hidden)),
    "custom Function": lambda model, hidden, x: Reverse.apply(model.head(hidden)),
    "shares memory with another output": with_a_view,
    "too little work": lambda model, hidden, x: F.dropout(model.head(hidden)).sin(),
    "torch.func transform": lambda model, hidden, x: torch.vmap(model.head)(hidden),
}


@pytest.mark.parametrize("reason", KEPT)
def test_the_report_says_why_an_output_stays(debug, reason):
    _, fn, x = settled(debug, Encoder(KEPT[reason]))
    assert not any(map(is_lazy, fn(x)))
    assert reason in reasons("not_deferred")


def test_an_output_that_the_loss_needs_is_not_even_probed(debug, monkeypatch):
    monkeypatch.setattr("lazybwd._torch.dynamo.probe.probe", None)
    model, x = Encoder(), batch()
    fn = debug(lambda x: ((logits := model(x)[1]).logsumexp(1), logits))
    train(lambda: fn(x))
    assert not is_lazy(fn(x)[1]) and not reasons("not_deferred")


def test_one_trunk_serves_every_size(both):
    def tail(model, hidden, x):
        return (model.head(hidden) * model.scale).view(x.size(0), 2, CLASSES // 2).transpose(0, 1) / x.size(0)

    def program(compile):
        model, found = Encoder(tail), []
        model.scale = 0.5
        fn = compile(model, dynamic=True)
        train(lambda: fn(batch(300)))
        for rows in (280, 17):
            model.zero_grad()
            logits = deferring(compile, lambda: fn(batch(rows)))[1]  # noqa: B023
            found.append((logits.shape, logits.stride()))
            logits.square().sum().backward()
            found.append((logits + 0, grads(model)))
        return found

    check(program, both, 1e-4)
    assert counts("regions") == [2]


def test_an_output_is_looked_at_again_once_its_sizes_have_grown(debug):
    model = Encoder()
    fn = debug(model, dynamic=True)
    train(lambda: fn(batch(8)), STEPS + 1)
    assert counts("deferred_forwards") == [0]
    train(lambda: fn(batch(300)), STEPS)
    assert is_lazy(fn(batch(300))[1])
