"""Whoever reads a deferred output gets the value of its own forward."""

import contextlib
import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from deferral_support import CLASSES, LOGITS, ROWS, STEPS, Encoder, batch, deferring, is_lazy, settled, train
from support import assert_same, check, counts, eager, grads, memory, operators_run
from support.reads import READS
from torch._dynamo.utils import counters
from torch.utils.dlpack import to_dlpack

from lazybwd.deferral.history import QUIET_STEPS, READ_WINDOW


def test_an_unread_output_costs_neither_work_nor_memory(both):
    _, fn, x = settled(both, steps=STEPS + 1)

    def step():
        hidden, logits = fn(x)
        assert (logits.shape, logits.stride(), logits.dtype) == ((ROWS, CLASSES), (CLASSES, 1), torch.float32)
        assert logits.is_cpu and logits.requires_grad and logits.is_contiguous() and len(logits) == ROWS
        logits.register_hook(print)
        assert logits.grad_fn.next_functions and is_lazy(logits.detach().clone().float().contiguous())
        assert logits.new_zeros(()) == 0 and torch.ones_like(logits, device="meta").shape == logits.shape
        hidden.square().mean().backward()

    assert operators_run(step).count("aten::addmm") == 1
    assert memory(step).peak < LOGITS / 2
    assert counts("deferred_forwards", "deferred_computed") == [3, 0]


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_every_way_to_read_gives_the_value_of_its_forward(debug, grad_mode):
    model, fn, x = settled(debug, steps=0)
    student = torch.zeros((), requires_grad=True)

    def step():
        with grad_mode():
            outputs = fn(x)
        (outputs[0].clone().sum() + student).backward()
        return outputs[1]

    for _ in range(STEPS):
        step()
    for name, read in READS.items():
        for _ in range(READ_WINDOW // 2):
            step()
        logits = deferring(debug, step)
        with grad_mode():
            expected = model(x)[1]
        with grad_mode() if name == "parameter" else contextlib.nullcontext():
            found, expected = read(logits), read(expected)
        assert_same(found, expected)
        assert found.requires_grad == expected.requires_grad, name
    assert counts("deferred_computed") == [len(READS)]


def test_a_read_of_a_watched_output_is_noticed_even_without_an_operator(debug):
    model, x = Encoder(), batch()
    native = {"native": lambda tensor: torch.from_dlpack(to_dlpack(tensor))}
    for name, read in ({name: READS[name] for name in ("pickle", "numpy", "stock_compiled")} | native).items():
        torch.compiler.reset()
        fn, kinds = debug(model), []
        for _ in range(STEPS + 1):
            hidden, logits = fn(x)
            kinds.append(is_lazy(logits))
            assert_same(read(logits).detach(), read(model(x)[1]).detach())
            hidden.sum().backward()
        assert kinds == [False] * QUIET_STEPS + [True] * 3 + [False] * 3, name


def test_it_prints_and_refuses_as_a_plain_tensor_does(debug):
    model, fn, x = settled(debug, Encoder(lambda model, hidden, x: model.head(hidden).amax()))
    largest, expected = deferring(debug, lambda: fn(x))[1], model(x)[1]
    assert f"{largest:.3f}" == f"{expected:.3f}" and str(largest.detach()) == str(expected.detach())
    assert float(largest.detach()) == pytest.approx(expected.item()) and "grad_fn" in repr(largest)
    with pytest.raises(RuntimeError, match="requires grad"):
        largest.numpy()
    with pytest.raises(RuntimeError, match="deepcopy"):
        copy.deepcopy(largest)
    largest.note = "kept"
    loaded = pickle.loads(pickle.dumps(largest))
    assert (type(loaded), loaded.note) == (torch.Tensor, "kept")


def test_native_code_that_takes_an_address_gets_an_error_until_the_output_is_read(debug):
    model, fn, x = settled(debug)
    logits = deferring(debug, lambda: fn(x))[1].detach()
    with pytest.raises(RuntimeError, match="Cannot access data pointer"):
        to_dlpack(logits)
    assert_same(torch.from_dlpack(to_dlpack(logits.view_as(logits))), model(x)[1].detach())
    assert_same(torch.from_dlpack(to_dlpack(logits)), model(x)[1].detach())


def set_data(tensor):
    tensor.data = torch.ones(3)


CHANGES = {
    "in_place": lambda t: t.mul_(2),
    "view": lambda t: t[0].mul_(2),
    "detached": lambda t: t.detach().zero_(),
    "numpy": lambda t: t.detach().numpy().fill(3),
    "transposed": lambda t: t.t_(),
    "out": lambda t: torch.ones(ROWS, CLASSES, out=t.detach()),
    "data": set_data,
}


@pytest.mark.parametrize("steps", [QUIET_STEPS, STEPS], ids=["watched", "deferred"])
def test_a_change_reaches_its_aliases_and_not_its_clones(debug, steps):
    def program(compile):
        found = []
        for change in CHANGES.values():
            if steps == QUIET_STEPS or not found:
                torch.compiler.reset()
                _, fn, x = settled(compile, steps=steps)
            else:
                train(lambda: fn(x), READ_WINDOW)  # noqa: B023
            logits = fn(x)[1]
            assert compile is eager or is_lazy(logits)
            alias, clone = logits.detach(), logits.clone()
            change(logits)
            found.append([(each.shape, each.stride(), each.detach() + 0) for each in (logits, alias, clone)])
        return found

    check(program, debug)


@pytest.mark.parametrize("steps", [QUIET_STEPS, STEPS], ids=["watched", "deferred"])
def test_a_change_never_reaches_what_the_backward_has_saved(debug, steps):
    model, fn, x = settled(debug, Encoder(lambda model, hidden, x: model.head(hidden).tanh()), steps)
    fn(x)[1].mul_(2).sum().backward()
    found = grads(model)
    model.zero_grad()
    (model(x)[1] * 2).sum().backward()
    assert_same(found, grads(model), 1e-3)


def test_threads_that_read_at_once_compute_it_once(debug):
    model, fn, x = settled(debug)
    logits, barrier = deferring(debug, lambda: fn(x))[1], threading.Barrier(4)

    def read(_):
        barrier.wait()
        return logits.data_ptr(), logits + 0

    with ThreadPoolExecutor(4) as pool:
        addresses, values = zip(*pool.map(read, range(4)))
    assert len(set(addresses)) == 1 and counts("deferred_computed") == [1]
    assert_same(values, [model(x)[1]] * 4)


def test_it_is_computed_under_the_autocast_of_its_forward(debug):
    def tail(model, hidden, x):
        with torch.autocast("cpu", enabled=False):
            exact = model.head(hidden.float())
        return model.head(hidden), exact

    def program(compile):
        model, fn, x = settled(compile, Encoder(tail), steps=0)
        forward = torch.autocast("cpu", torch.bfloat16)(lambda: fn(x))
        train(forward)
        model.zero_grad()
        _, rough, exact = deferring(compile, forward)
        (rough.float().mean() + exact.mean()).backward()
        return rough + 0, exact + 0, model.head.weight.grad

    check(program, debug)


def test_reading_takes_little_more_memory_than_the_value(debug):
    _, fn, x = settled(debug, steps=STEPS + 1)
    logits = fn(x)[1]
    assert memory(lambda: logits[0]).peak < 1.2 * LOGITS


def test_an_error_in_an_unread_output_is_raised_when_it_is_read(debug):
    x, rows = batch(), torch.arange(ROWS)
    model = Encoder(lambda model, hidden, x: model.head(hidden[rows]))
    fn = debug(model)
    train(lambda: fn(x))
    rows[0] = ROWS
    hidden, logits = fn(x)
    rows[0] = 0
    hidden.sum().backward()
    with pytest.raises(IndexError):
        logits.sum()


def doubled_in_place(logits):
    return logits.mul_(2).tanh().mean() + logits[1].sum()


@pytest.mark.parametrize(
    ("backend", "dynamic"), [("inductor", False), ("lazybwd", False), ("aot_eager", True), ("lazybwd_eager", True)]
)
def test_a_compiled_function_can_differentiate_and_change_it_or_its_view(debug, backend, dynamic):
    def program(compile):
        model, fn, x = settled(compile)
        consumer, found = compile(doubled_in_place, backend=backend, dynamic=dynamic), []
        for stance in ("default", "fail_on_recompile"):
            for select in (lambda logits: logits, lambda logits: logits[2:])[: 1 + dynamic]:
                train(lambda: fn(x), READ_WINDOW)
                model.zero_grad()
                logits = deferring(compile, lambda: fn(x))[1]
                with torch.compiler.set_stance(stance):
                    consumer(select(logits)).backward()
                found.append((grads(model), logits.detach() + 0))
        return found

    check(program, debug, 1e-4)


def test_a_warm_start_loads_the_trunk_from_the_disk_cache(unpadded):
    def run():
        torch.compiler.reset()
        before = counters["aot_autograd"].copy()
        model, fn, x = settled(unpadded, steps=STEPS + 1)
        assert_same(deferring(unpadded, lambda: fn(x)), model(x))
        return counters["aot_autograd"] - before

    run()
    warm = run()
    assert (warm["autograd_cache_hit"], warm["autograd_cache_miss"]) == (2, 0)
