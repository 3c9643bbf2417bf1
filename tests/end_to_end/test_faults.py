"""A compile that is interrupted or fails leaves nothing behind."""

import threading

import pytest
import torch
from support import SETTLING_STEPS, Heads, assert_same, check, grads, leaf
from support.views import expanded, transposed
from torch._functorch._aot_autograd import autograd_cache, graph_capture, graph_compile, runtime_wrappers

import lazybwd
from lazybwd._torch.aot import joint
from lazybwd._torch.dynamo.settings import COMPILE_LOCK

INTERRUPTIONS = [KeyboardInterrupt, MemoryError, torch.OutOfMemoryError]


class Saboteur:
    """An Inductor pass that raises while it is armed."""

    def __init__(self):
        self.errors = []

    def __call__(self, *_):
        if self.errors:
            raise self.errors.pop()


def global_state():
    taken = []

    def try_the_lock():
        taken.append(not COMPILE_LOCK.acquire(blocking=False) or COMPILE_LOCK.release())

    thread = threading.Thread(target=try_the_lock)
    thread.start()
    thread.join()
    return (
        taken,
        torch.autograd.grad,
        graph_capture.create_joint,
        graph_compile.aot_dispatch_autograd_graph,
        runtime_wrappers.RuntimeWrapper.post_compile,
        autograd_cache.AOTAutogradCache.make_entry,
        torch.compiler.config.cache_key_tag,
        torch._functorch.config.force_non_lazy_backward_lowering,
        torch._inductor.config.post_grad_custom_post_pass,
        torch._guards.TracingContext.try_get(),
        torch.is_grad_enabled(),
        torch.is_anomaly_enabled(),
        torch._C._len_torch_dispatch_stack(),
    )


@pytest.fixture(autouse=True)
def nothing_left_behind():
    before = global_state()
    yield
    assert global_state() == before


@pytest.mark.parametrize("error", INTERRUPTIONS)
def test_an_interrupted_variant_is_built_by_the_next_backward(inductor, error):
    saboteur, x = Saboteur(), leaf(4, 3)
    y = inductor(lambda x: x.sin(), options={"post_grad_custom_post_pass": saboteur})(x)
    saboteur.errors.append(error("injected"))
    with pytest.raises(BaseException, match="injected"):
        y.sum().backward()
    assert lazybwd.stats()["variants"] == 0
    y.sum().backward()
    assert_same(x.grad, x.detach().cos())


def test_if_a_variant_fails_stocks_backward_runs_with_one_warning(inductor):
    saboteur, x = Saboteur(), leaf(4, 3)
    fn = inductor(lambda x: x.sin(), options={"post_grad_custom_post_pass": saboteur})
    fn(x)
    saboteur.errors.append(ValueError("injected"))
    with pytest.warns(lazybwd.FallbackWarning, match="stock's backward runs.*injected") as warned:
        for tangent in (transposed(4, 3), transposed(4, 3), expanded(4, 3)):
            assert_same(torch.autograd.grad(fn(x), x, tangent)[0], tangent * x.detach().cos())
    assert sum(issubclass(warning.category, lazybwd.FallbackWarning) for warning in warned) == 1
    assert [lazybwd.stats()[name] for name in ("variants", "fallbacks", "copies")] == [2, 2, 2]


def test_if_no_backward_compiles_it_runs_uncompiled_and_unused_gradients_stay_none(inductor):
    saboteur, x, w = Saboteur(), leaf(4, 3), leaf(3)
    y, _ = inductor(lambda x, w: (x.sin(), w.sqrt()), options={"post_grad_custom_post_pass": saboteur})(x, w)
    saboteur.errors += [ValueError("injected")] * 9
    with pytest.warns(lazybwd.FallbackWarning, match="uncompiled.*injected"):
        y.sum().backward()
    assert_same((x.grad, w.grad), (x.detach().cos(), None))


@pytest.fixture
def in_the_joint(monkeypatch):
    """Raises at the deepest point, with every patch in place."""
    saboteur, differentiate = Saboteur(), joint._differentiate
    monkeypatch.setattr(joint, "_differentiate", lambda *args: saboteur() or differentiate(*args))
    return saboteur


@pytest.mark.parametrize("error", INTERRUPTIONS)
def test_an_interrupted_plan_is_built_by_a_later_step(debug, in_the_joint, error):
    model, x, interruptions = Heads(), torch.randn(256, 32), 0
    fn = debug(model)
    fn(x)
    in_the_joint.errors.append(error("injected"))
    for _ in range(SETTLING_STEPS + 4):
        try:
            fn(x)[0].sum().backward()
        except error:
            interruptions += 1
    assert (interruptions, lazybwd.stats()["plans"]) == (1, 2)


def test_an_interrupted_derivative_is_built_by_the_next_backward(debug, in_the_joint):
    x = leaf(3)
    y = debug(lambda x: x.sin())(x).sum()
    in_the_joint.errors.append(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        torch.autograd.grad(y, x, create_graph=True)
    torch.autograd.grad(y, x, create_graph=True)[0].sum().backward()
    assert_same(x.grad, -x.detach().sin())


def test_a_plan_that_fails_leaves_the_first_one_running(debug, in_the_joint):
    def program(compile):
        model, x = Heads(), torch.randn(256, 32)
        fn = compile(model)
        in_the_joint.errors.clear()
        fn(x)
        in_the_joint.errors.append(ValueError("injected"))
        for _ in range(2 * SETTLING_STEPS):
            fn(x)[0].mean().backward()
        return grads(model)

    with pytest.warns(lazybwd.FallbackWarning, match="saves more.*injected"):
        check(program, debug)
    assert [lazybwd.stats()[name] for name in ("plans", "fallbacks")] == [1, 1]
