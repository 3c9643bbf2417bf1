"""Adding into `.grad` beside other threads and streams, which the engine would order for its own additions."""

import threading
from unittest import mock

import pytest
import torch
from support import counts, leaf, reasons
from torch.autograd.graph import get_gradient_edge

from lazybwd._torch.eager import accumulators
from lazybwd.dispatch import Dispatcher

pytestmark = pytest.mark.usefixtures("at_any_size")

PATIENCE = 30


@pytest.fixture
def weight():
    return torch.zeros(8, 8, requires_grad=True)


@pytest.fixture
def loss(debug, weight):
    """Its gradient is ones, and is added in place. So far `.grad` is zeros."""
    fn = debug(lambda: (torch.ones(1, 8) @ weight).sum())
    for _ in range(2):
        fn().backward()
    weight.grad.zero_()
    return fn


@pytest.mark.parametrize("begins", ["before the backward", "before the addition"])
def test_it_is_left_to_autograd_while_an_eager_backward_runs_in_another_thread(weight, loss, begins):
    began, may_end, other = threading.Event(), threading.Event(), weight.sum()
    other.register_hook(lambda _: began.set() or (may_end.wait(PATIENCE) and None))
    thread, before, prepare = (
        threading.Thread(target=other.backward),
        counts("bytes_added_in_place"),
        Dispatcher.prepare,
    )

    def begin(moment):
        if moment == begins:
            thread.start()
            began.wait(PATIENCE)

    begin("before the backward")
    with mock.patch.object(Dispatcher, "prepare", lambda *args: begin("before the addition") or prepare(*args)):
        loss().backward()
    may_end.set()
    thread.join()
    assert counts("bytes_added_in_place") == before
    assert ("another thread" in reasons("not_added")) == (begins == "before the backward")
    loss().backward()
    assert counts("bytes_added_in_place") == [before[0] + weight.nbytes]
    assert (weight.grad == 3).all()


def test_an_eager_backward_that_begins_during_an_addition_waits_for_it(weight, loss):
    thread, run, seen = threading.Thread(target=weight.sum().backward), Dispatcher.run, []

    def run_beside_it(*args):
        thread.start()
        thread.join(0.3)
        seen.append((thread.is_alive(), weight.grad.sum().item()))
        return run(*args)

    with mock.patch.object(Dispatcher, "run", run_beside_it):
        loss().backward()
    thread.join()
    assert seen == [(True, 0)]
    assert (weight.grad == 2).all()


def test_an_idle_thread_does_not_stop_it(weight, loss):
    done, before = threading.Event(), counts("bytes_added_in_place")
    thread = threading.Thread(target=done.wait)
    thread.start()
    loss().backward()
    done.set()
    thread.join()
    assert counts("bytes_added_in_place") == [before[0] + weight.nbytes]


class Stream(torch.Stream):
    """A real stream, which needs no device. It compares with None as all do on torch 2.11."""

    __hash__ = torch.Stream.__hash__

    def __ne__(self, other):
        return other is not None and super().__ne__(other)

    def wait_stream(self, other):
        vars(self).setdefault("waited_for", []).append(other.stream_id)


def stream(number):
    return Stream(stream_id=number, device_index=0, device_type=1)


def waited_for(stream):
    return vars(stream).get("waited_for", [])


@pytest.mark.parametrize("number", [1, 2])
def test_a_leafs_node_on_another_stream_waits_for_the_addition(number):
    w, ours, its = leaf(3), stream(1), stream(number)
    node = get_gradient_edge(w).node
    with mock.patch.object(torch.accelerator, "current_stream") as current:
        for _ in range(2):
            current.return_value = ours
            accumulators.follow_this_stream([node])
            current.return_value = its
            w.sum().backward()
    assert (waited_for(its), current.call_count) == (([], 3) if number == 1 else ([1, 1], 4))


def test_an_addition_waits_for_an_earlier_one_on_another_stream():
    streams, w = [stream(1), stream(2), stream(2)], leaf(3)
    w.register_hook(lambda _: [accumulators.follow_earlier_additions() for _ in streams] and None)
    with mock.patch.object(torch.accelerator, "current_stream", side_effect=streams):
        w.sum().backward()
    assert list(map(waited_for, streams)) == [[], [1], [1]]


def test_the_wait_for_a_stream_is_not_taken_for_a_users_hook(weight, loss):
    """On a device it is registered by the first of the forwards that share a weight."""
    total, before = loss() + loss() + loss(), counts("bytes_added_in_place")
    with mock.patch.object(torch.accelerator, "current_stream", return_value=stream(1)):
        accumulators.follow_this_stream([get_gradient_edge(weight).node])
        total.backward()
    assert counts("bytes_added_in_place") == [before[0] + 3 * weight.nbytes]
    assert (weight.grad == 3).all()
