"""Lazy logits, with a device's kernels, streams and graphs."""

import functools

import pytest
import torch
from gpu_support import DEVICE, MARKS, cuda_only, randn, take_gradients
from support import check, counts, eager
from support.logit_losses import LOSSES, Logits, step_in
from torch import nn

pytestmark = MARKS


@pytest.fixture(autouse=True)
def as_worthwhile_as_on_a_cpu(monkeypatch):
    monkeypatch.setattr("lazybwd.logits.analysis.layers.DEVICE_LOGITS_FACTOR", 1)


def settled(compile):
    """The model, and a step that returns its unread logits."""
    model = nn.ModuleList([nn.Linear(64, 64), nn.Linear(64, 4096)]).to(DEVICE)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)

    @compile
    def forward(x):
        hidden = model[0](x).tanh()
        return hidden * 2, model[1](hidden + x)

    def step(with_logits=False):
        optimiser.zero_grad()
        hidden, logits = forward(randn(512, 64))
        loss = hidden.square().mean() + (logits.square().mean() if with_logits else 0)
        del hidden
        loss.backward()
        optimiser.step()
        model[1].weight.data.mul_(0.9)
        return logits.detach()

    for _ in range(4):
        step()
    assert compile is eager or counts("deferred_forwards", "deferred_computed") == [4, 0]
    return model, step


@pytest.mark.parametrize("mode", [None, pytest.param("reduce-overhead", marks=cuda_only)])
def test_an_output_is_read_after_the_next_step_and_joins_the_loss(inductor, mode):
    def program(compile):
        model, step = settled(compile)
        logits = step()
        step()
        late = logits.flip(0)
        step(with_logits=True)
        return late, take_gradients(model.parameters())

    check(program, functools.partial(inductor, mode=mode), 1e-4)


@cuda_only
def test_a_reader_on_another_stream_waits_for_the_forward(inductor):
    def program(compile):
        step, side = settled(compile)[1], torch.cuda.Stream()
        torch.cuda._sleep(100_000_000)  # The forward is queued behind this.
        logits = step()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            read = logits.flip(0)
        torch.cuda.synchronize()
        return read

    check(program, inductor, 1e-4)


@pytest.mark.parametrize("place", ["outside", "inside"])
@pytest.mark.parametrize("loss", ["masked labels", "preferred", "entropy", "jensen-shannon", "top five"])
def test_any_loss_goes_by_chunks_for_any_length(inductor, loss, place):
    def program(compile):
        model, teacher = (Logits(64, 4099).to(DEVICE) for _ in range(2))
        step, losses = step_in(place, compile, model, teacher, LOSSES[loss], dynamic=True), []
        for length in (200, 171, 233):
            losses.append(step(model.batch(length)))
            losses[-1].backward()
        return losses, take_gradients(model.parameters())

    check(program, inductor, 1e-4)
    assert counts("chunked_forwards") >= [3] and counts("deferred_computed") == [0]


@pytest.mark.parametrize("mode", [None, pytest.param("reduce-overhead", marks=cuda_only)])
def test_a_loss_outside_the_region_trains_as_in_eager(inductor, mode):
    def program(compile):
        model = Logits(64, 4099).to(DEVICE)
        forward, optimiser = compile(model), torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(4):
            optimiser.zero_grad()
            LOSSES["z-loss"](forward(ids := model.batch(200)), None, ids).backward()
            optimiser.step()
        return list(model.parameters())

    check(program, functools.partial(inductor, mode=mode), 1e-4)
    assert counts("chunked_forwards", "deferred_computed") == [4, 0]
