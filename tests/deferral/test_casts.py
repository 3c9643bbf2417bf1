"""The cast of an unread output is an unread output, in eager and behind a graph break."""

import pytest
import torch
from deferral_support import STEPS, Encoder, batch, deferring, is_lazy, settled
from support import check, counts, eager, grads
from support.runs import as_in_a_new_process, keeping_notes

from lazybwd.deferral.history import QUIET_STEPS


def widened(outputs):
    return [each.double() for each in outputs]


def cast_in_eager(compile, model):
    forward = compile(model)
    return lambda x: widened(forward(x))


def cast_behind_a_graph_break(compile, model, **arguments):
    def forward(x):
        outputs = model(x)
        torch._dynamo.graph_break()
        return widened(outputs)

    return compile(forward, fullgraph=False, **arguments)


def cast_at_any_size(compile, model):
    return cast_behind_a_graph_break(compile, model, dynamic=True)


WAYS = pytest.mark.parametrize("way", [cast_in_eager, cast_behind_a_graph_break, cast_at_any_size])


@WAYS
def test_a_cast_is_no_read_and_can_be_read_and_differentiated_later(both, way):
    def program(compile):
        model, x = Encoder(), batch()
        forward = way(compile, model)
        for _ in range(STEPS + 2):
            hidden, logits = forward(x)
            hidden.square().mean().backward(retain_graph=True)
        assert compile is eager or counts("deferred_forwards", "deferred_computed") == [2, 0]
        logits.square().mean().backward()
        return logits + 0, grads(model)

    check(program, both, 1e-4)


@WAYS
def test_a_cast_that_is_read_at_every_step_keeps_its_output_plain(debug, way):
    forward, x = way(debug, Encoder()), batch()
    for _ in range(STEPS + 2):
        hidden, logits = forward(x)
        (hidden.mean() + logits.detach().max()).backward()
    assert not is_lazy(logits)
    assert counts("deferred_forwards") == [0]


@WAYS
def test_a_warm_start_defers_a_cast_from_its_first_step(debug, way):
    with keeping_notes():
        for _ in range(2):
            as_in_a_new_process()
            forward, x = way(debug, Encoder()), batch()
            for _ in range(STEPS + 1):
                forward(x)[0].mean().backward()
    assert counts("deferred_forwards", "deferred_computed") == [STEPS + 1, 0]


@pytest.mark.parametrize("steps", [QUIET_STEPS, STEPS], ids=["watched", "deferred"])
def test_each_cast_rounds_and_has_memory_of_its_own(debug, steps):
    def program(compile):
        _, fn, x = settled(compile, steps=steps)
        logits = fn(x)[1].detach()
        narrow, again, copy = logits.bfloat16(), logits.bfloat16().float(), logits.to(copy=True)
        assert compile is eager or all(map(is_lazy, (narrow, again, copy)))
        assert torch.equal(again, again.bfloat16().float())
        logits.add_(1)
        copy.sub_(1)
        return logits + 0, copy + 0, (narrow - again).abs().max(), (again + 1 - logits).abs().max() < 0.1

    check(program, debug, 1e-4)


@pytest.mark.parametrize("convert", [torch.Tensor.long, lambda t: t.to("meta")])
def test_any_other_conversion_is_a_read(debug, convert):
    _, fn, x = settled(debug)
    assert not is_lazy(convert(deferring(debug, lambda: fn(x))[1]))
    assert counts("deferred_computed") == [1]


@pytest.mark.parametrize("how", ["by name", "by stance"])
def test_a_cast_that_stock_compiles_gets_the_values(inductor, how):
    model, fn, x = settled(inductor)
    logits = deferring(inductor, lambda: fn(x))[1].detach()
    cast = torch.compile(lambda t: t.double(), backend="inductor" if how == "by name" else "lazybwd")
    with torch.compiler.set_stance(force_backend="inductor" if how == "by stance" else None):
        torch.testing.assert_close(cast(logits), model(x)[1].double(), rtol=1e-4, atol=1e-4)
