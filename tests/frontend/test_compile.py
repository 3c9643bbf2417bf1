"""`lazybwd.compile`: its arguments, and its use as a decorator."""

import inspect

import pytest
import torch
from support.ways_in import (  # noqa: F401
    DEBUG,
    Net,
    assert_lazybwd_ran,
    assert_same_weights,
    clean_slate,
    record_backend_calls,
    train,
)
from torch import nn

import lazybwd
from lazybwd.core.options import NAMES
from lazybwd.frontend.api import CompileKeywords


def wave(x):
    return x.sin() * x


def assert_gradient_of_wave(function):
    x = torch.linspace(-1, 1, 5, requires_grad=True)
    torch.testing.assert_close(torch.autograd.grad(function(x).sum(), x), torch.autograd.grad(wave(x).sum(), x))
    assert_lazybwd_ran()


def test_a_compiled_model_trains_to_eagers_weights():
    compiled = train(lazybwd.compile(Net(), backend=DEBUG, fullgraph=True, max_variants=4))
    assert type(compiled) is torch._dynamo.OptimizedModule
    assert_same_weights(compiled, train(Net()))
    assert_lazybwd_ran()


def test_a_bare_decorator_compiles_with_inductor():
    @lazybwd.compile
    def decorated(x):
        """Its docstring."""
        return x.sin() * x

    assert (decorated.__name__, decorated.__doc__) == ("decorated", "Its docstring.")
    assert_gradient_of_wave(decorated)


def test_a_decorator_with_arguments_works_on_methods():
    class Wave(nn.Module):
        @lazybwd.compile(backend=DEBUG, fullgraph=True, repartition=False)
        def forward(self, x):
            return x.sin() * x

    assert_gradient_of_wave(Wave())


def test_one_decorator_serves_many_functions_with_all_its_options(monkeypatch):
    backend_calls = record_backend_calls(monkeypatch)
    filtered = []

    def keep_all(guards):
        filtered.append(guards)
        return [True] * len(guards)

    options = {"guard_filter_fn": keep_all}
    decorate = lazybwd.compile(options=options, max_variants=2)
    decorate(wave)(torch.ones(2))
    decorate(lambda x: x.cos())(torch.ones(2))
    assert backend_calls == [("lazybwd", {"options": {"max_variants": 2}})] * 2
    assert len(filtered) == 2
    assert options == {"guard_filter_fn": keep_all}


def test_the_original_module_is_left_uncompiled():
    model = Net()
    lazybwd.compile(model, backend=DEBUG)
    train(model)
    assert type(model) is Net
    assert lazybwd.stats()["regions"] == 0


def test_a_mode_goes_together_with_our_options_and_inductors(monkeypatch):
    backend_calls = record_backend_calls(monkeypatch)
    options = {"epilogue-fusion": False, "max_variants": 2, "keep-inputs": True}
    lazybwd.compile(wave, mode="max-autotune", options=options, max_variants=4)(torch.ones(2))
    expected = torch._inductor.list_mode_options("max-autotune")
    expected = {**expected, "epilogue_fusion": False, "max_variants": 4, "keep_inputs": True}
    assert backend_calls == [("lazybwd", {"options": expected})]


@pytest.mark.parametrize("backend", [None, "inductor", "lazybwd"])
def test_the_default_backend_under_any_name_is_lazybwd(monkeypatch, backend):
    backend_calls = record_backend_calls(monkeypatch)
    lazybwd.compile(wave, backend=backend)(torch.ones(2))
    assert backend_calls == [("lazybwd", {})]


def test_dynamic_and_fullgraph_reach_dynamo(monkeypatch):
    backend_calls = record_backend_calls(monkeypatch)
    compiled = lazybwd.compile(wave, dynamic=True)
    compiled(torch.ones(3))
    compiled(torch.ones(5))
    assert len(backend_calls) == 1
    with pytest.raises(torch._dynamo.exc.Unsupported):
        lazybwd.compile(lambda x: print(x.sin()), fullgraph=True)(torch.ones(2))


def test_disable_returns_the_model_itself():
    model = Net()
    assert lazybwd.compile(model, disable=True) is model


def test_every_argument_of_torch_compile_and_every_option_is_a_typed_keyword():
    arguments = set(inspect.signature(torch.compile).parameters) - {"model"}
    assert arguments | set(NAMES) <= set(CompileKeywords.__annotations__)


@pytest.mark.parametrize("model", [wave, None], ids=["call", "decorator"])
@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"max_variant": 4}, TypeError, "'max_variant'.*closest.*'max_variants'"),
        ({"full_graph": True}, TypeError, "'full_graph'.*closest.*'fullgraph'"),
        ({"options": {"max_autotun": True}}, ValueError, "'max_autotun'.*closest.*'max_autotune'"),
        ({"options": {"max_autotune": "yes"}}, RuntimeError, "max_autotune"),
        ({"unused_gradients": "zero"}, ValueError, "closest is 'zeros'"),
        ({"max_variants": 0}, ValueError, "at least 1"),
        ({"mode": "fastest"}, RuntimeError, "fastest"),
        ({"backend": "aot_eager"}, ValueError, "lazybwd_eager.*aot_eager"),
    ],
)
def test_a_bad_argument_fails_at_once(model, keywords, error, message):
    with pytest.raises(error, match=message):
        lazybwd.compile(model, **keywords)


def test_a_compiled_child_does_not_break_its_parents_graph():
    def parent(child):
        return nn.Sequential(child, nn.Tanh())

    model = train(lazybwd.compile(parent(lazybwd.compile(Net(), backend=DEBUG)), backend=DEBUG, fullgraph=True))
    assert_same_weights(model, train(parent(Net())))
    assert lazybwd.stats()["regions"] == 1


def test_a_call_inside_compiled_code_does_not_break_the_graph():
    assert_gradient_of_wave(lazybwd.compile(lambda x: lazybwd.compile(wave)(x), backend=DEBUG, fullgraph=True))
