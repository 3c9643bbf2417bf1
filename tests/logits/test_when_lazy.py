"""Which loops get lazy logits, and what a step costs beside stock's."""

import functools

import pytest
import torch
import torch.nn.functional as F
from logits_support import (
    CLASSES,
    LOGITS,
    ROWS,
    WIDTH,
    Encoder,
    batch,
    features_and_logits,
    is_lazy,
    loss_and_logits,
    whole,
)
from support import assert_same, check, counts, eager, memory, reasons
from support.stand_ins.graph_trees import graph_trees
from torch import nn

import lazybwd
from lazybwd.logits.lazy.habit import Habit


def laziness(forward, steps, reads):
    found = []
    for step in range(steps):
        first, logits = forward(batch())
        found.append(type(logits) is not torch.Tensor)
        first.sum().backward()
        if reads(step):
            logits.argmax()
    return found


@pytest.mark.limit("An occasional read")
def test_a_read_now_and_then_leaves_them_lazy_and_compiles_nothing(debug):
    assert all(laziness(debug(Encoder(loss_and_logits)), 20, lambda step: step % 3))
    assert counts("deferred_computed", "regions", "plans", "variants") == [13, 1, 1, 1]


def test_logits_that_are_read_at_every_step_are_plain_until_that_ends(debug):
    found = laziness(debug(Encoder(loss_and_logits)), 40, lambda step: step < 10)
    assert found == [True] * 3 + [False] * 32 + [True] * 5
    assert counts("chunked_forwards", "regions", "plans", "variants") == [40, 1, 1, 1]


@pytest.mark.parametrize("place", ["outside", "inside"])
@pytest.mark.parametrize("rows", [ROWS, 4 * ROWS])
def test_a_loss_after_the_body_needs_larger_logits_than_a_loss_head(debug, monkeypatch, place, rows):
    monkeypatch.undo()

    def loss(logits):
        return logits.logsumexp(1).square().sum()

    forward = debug(Encoder(lambda model, hidden, _: (loss if place == "inside" else torch.clone)(model.head(hidden))))
    result = forward(batch(rows))
    (result if place == "inside" else loss(result)).backward()
    assert counts("chunked_forwards") == [rows > ROWS]
    assert ("too small" in reasons("not_chunked") + reasons("not_deferred")) == (rows == ROWS)


@pytest.mark.parametrize("loss", ["none", "in the region", "outside", "under no_grad"])
def test_trained_logits_that_only_a_metric_takes_at_every_step_are_plain(debug, loss):
    forward, other = (
        debug(Encoder(loss_and_logits if loss == "in the region" else features_and_logits)),
        debug(Encoder()),
    )
    for _ in range(5):
        with torch.set_grad_enabled(loss != "under no_grad"):
            first, logits = forward(batch())
        logits.argmax(1)
        first = logits.logsumexp(1) if loss == "outside" else first if first.requires_grad else other(batch())[0]
        first.sum().backward()
    assert is_lazy(logits) == (loss != "none") and ("a metric" in reasons("not_deferred")) == (loss == "none")


def test_lazy_logits_are_tried_ever_more_rarely():
    habit, lazy = Habit(has_loss=True), []
    for step in range(1600):
        if habit.on_forward(step):
            habit.on_read(habit.on_lazy())
            lazy.append(step)
    assert lazy == [0, 1, 2, 35, 100, 229, 486, 999, 1512]


def test_plain_logits_share_their_matmul_with_the_loss(debug):
    forward, x = debug(Encoder(loss_and_logits)), batch()
    laziness(forward, 3, lambda _: True)
    with torch.profiler.profile(record_shapes=True) as profile:
        forward(x)[1].argmax()
    weights = [each.input_shapes[-1:] + each.input_shapes[1:2] for each in profile.events() if "mm" in each.name]
    assert sum([WIDTH, CLASSES] in each for each in weights) == 1


def test_of_two_heads_only_the_unread_one_stays_lazy(debug):
    model = Encoder(
        lambda model, hidden, x: (hidden, model.head(hidden), model.other(x)), other=nn.Linear(WIDTH, CLASSES)
    )
    forward, x = debug(model), batch()
    for _ in range(4):
        _, first, second = forward(x)
        first.argmax()
    assert (type(first), is_lazy(second)) == (torch.Tensor, True)
    assert_same(second, model(x)[2])


def test_a_compiled_reader_of_every_step_is_compiled_once(debug):
    def program(compile):
        model, metric, found = Encoder(), compile(lambda logits: logits.square().mean(), backend="aot_eager"), []
        forward = compile(model)
        for step in range(6):
            with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
                found.append(metric(forward(batch())[1]))
                found[-1].backward()
        return found, model.head.weight.grad

    check(program, debug)
    assert counts("deferred_forwards") == [3]


def test_no_lazy_logits_are_tried_while_compiles_are_forbidden(debug):
    forward = debug(Encoder())
    laziness(forward, 4, lambda _: True)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert not any(laziness(forward, 40, lambda _: False))
    assert all(laziness(forward, 2, lambda _: False))


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("outputs", [features_and_logits, loss_and_logits])
def test_a_loop_without_backwards_gets_plain_logits_unless_they_have_a_loss(debug, grad_mode, outputs):
    forward = debug(Encoder(outputs))
    with grad_mode():
        assert [is_lazy(forward(batch())[1]) for _ in range(18)] == [True] * 16 + [outputs is loss_and_logits] * 2


def test_a_teacher_under_no_grad_skips_its_logits(debug):
    teacher, student, x = debug(Encoder()), debug(nn.Linear(WIDTH, WIDTH)), batch()
    for _ in range(20):
        with torch.no_grad():
            target, logits = teacher(x)
        (student(x) - target).square().mean().backward()
    assert is_lazy(logits) and not logits.requires_grad
    assert "It needs no backward, and it did not compute output 1 in 20 forwards." in lazybwd.explain(teacher).details()


def test_a_run_never_holds_whole_logits_in_training_or_evaluation(debug):
    model, (x, labels) = Encoder(), (batch(8 * ROWS), torch.randint(CLASSES, (8 * ROWS,)))
    forward = debug(lambda: (F.cross_entropy(logits := model(x)[1], labels), logits))

    def run():
        for _ in range(3):
            forward()[0].backward()
        with torch.no_grad():
            return [forward()[0].item() for _ in range(20)]

    assert memory(run).peak < 8 * LOGITS / 2


def with_every_label(model, hidden, x):
    logits = model.head(hidden)
    return F.cross_entropy(logits, torch.arange(len(x))), logits


@pytest.mark.parametrize("outputs", [features_and_logits, with_every_label])
def test_no_step_that_reads_them_takes_more_memory_than_stocks(unpadded, outputs):
    def peak(compile):
        model, x = Encoder(outputs, 400), batch(2 * ROWS, 400)
        forward = compile(model)

        def run():
            for _ in range(5):
                model.zero_grad()
                first, logits = forward(x)
                whole(logits)
                first.sum().backward()
                del first, logits

        return memory(run).peak

    assert peak(unpadded) <= peak(functools.partial(torch.compile, backend="inductor"))
    assert counts("deferred_computed") == [3]


@pytest.mark.parametrize("other_weights", [1, 8])
def test_they_are_plain_if_a_read_after_the_update_would_pass_stocks_peak(debug, other_weights):
    def outputs(model, hidden, x):
        return with_every_label(model, hidden + model.other.weight[: len(x)], x)

    model, x = Encoder(outputs, 100, other=nn.Embedding(CLASSES * other_weights, 100)), batch(ROWS, 100)
    forward = debug(model)
    loss, logits = forward(x)
    assert is_lazy(logits) == (other_weights == 1)
    loss.backward()
    del logits
    assert is_lazy(forward(x)[1])  # With a `.grad`, stock holds a second set of gradients.


@pytest.mark.parametrize("reads", [False, True])
def test_a_read_frees_the_copy_of_an_unchanged_weight_first_and_chunks_fit_beside_it(debug, reads):
    forward, x = debug(Encoder(width=200)), batch(ROWS, 200)
    with torch.no_grad():
        forward(x)
        assert memory(lambda: forward(x)[1].argmax(0 if reads else 1)).peak < 1.25 * LOGITS
    assert counts("deferred_computed") == [reads]


def test_logits_that_are_smaller_than_their_weight_are_lazy_only_where_stock_holds_their_gradient(debug):
    model, x = Encoder(width=300), batch(ROWS, 300)
    forward = debug(model)
    with torch.no_grad():
        assert not is_lazy(forward(x)[1]) and "a copy of its weight" in reasons("not_deferred")
    assert [is_lazy(forward(x)[1]) for _ in range(2)] == [True, True]
    assert [is_lazy(each) for each in [forward(x)[1] for _ in range(3)]] == [True, False, False]


@pytest.mark.limit("Reading logits under CUDA graphs")
def test_under_cuda_graphs_they_outlive_the_pool_of_their_step():
    def program(compile):
        model, found = Encoder(loss_and_logits), []
        forward = compile(model)
        for _ in range(4):
            model.zero_grad()
            loss, logits = forward(batch())
            assert compile is eager or is_lazy(logits)
            loss.backward()
            found.append(logits.detach())
            del loss, logits
        return found

    with graph_trees() as trees:
        check(program, functools.partial(torch.compile, backend="lazybwd", mode="reduce-overhead"))
    assert trees.calls[-2:] == ["replay forward at 0", "replay backward at 1"]


def test_a_capture_of_the_users_gets_plain_logits(debug, monkeypatch):
    forward = debug(Encoder())
    assert is_lazy(forward(batch())[1])
    monkeypatch.setattr("lazybwd._torch.eager.cudagraphs.is_capturing", lambda: True)
    assert type(forward(batch())[1]) is torch.Tensor


def test_a_seeded_run_gives_the_same_bits_from_a_warm_cache(inductor, tmp_path):
    def weights():
        torch.compiler.reset()
        torch.manual_seed(0)
        model = Encoder(loss_and_logits)
        forward, optimiser = inductor(model), torch.optim.AdamW(model.parameters(), 1e-2)
        for _ in range(10):
            forward(batch())[0].backward()
            optimiser.step()
            optimiser.zero_grad()
        return list(model.parameters())

    with torch.compiler.config.patch(cache_key_tag=str(tmp_path)):
        cold, hits = weights(), torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"]
        assert_same(weights(), cold, 0)
    assert torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"] > hits
