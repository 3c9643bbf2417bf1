"""`lazybwd.enable`: which compiles it reroutes, with which options, and that it leaves nothing behind."""

import gc
import threading

import pytest
import torch
from support.ways_in import (  # noqa: F401
    DEBUG,
    Net,
    assert_lazybwd_ran,
    assert_same_weights,
    clean_slate,
    python,
    record_backend_calls,
    train,
)
from torch import compile as imported_earlier
from torch.nn.attention.flex_attention import flex_attention

import lazybwd
from lazybwd._torch.patches.reroute import stock_compile


def double(x):
    return x * 2


def backend_of(compiled):
    """Which backend a compiled module would run, without paying for Inductor."""
    return torch._dynamo.eval_frame.innermost_backend(compiled.dynamo_ctx.callback).compiler_name


def default_backend():
    return backend_of(torch.compile(Net()))


def in_place(model):
    model.compile()
    return model


@pytest.mark.parametrize(
    "compile",
    [
        lambda model: torch.compile(model),
        lambda model: torch.compile(model, backend="inductor", mode="default"),
        lambda model: torch.compile(fullgraph=True)(model),
        lambda model: torch.compiler.compile(model),
        imported_earlier,
        lambda model: imported_earlier(model, backend="inductor"),
        in_place,
    ],
    ids=["default", "named", "decorator", "torch.compiler", "imported", "imported and named", "module.compile"],
)
def test_a_rerouted_model_trains_to_eagers_weights_even_after_the_block(compile):
    model = Net()
    with lazybwd.enable(backend=DEBUG):
        compiled = compile(model)
    train(compiled)
    assert_same_weights(model, train(Net()))
    assert_lazybwd_ran()


def test_other_backends_are_left_alone():
    def custom(graph, example_inputs, **keywords):
        received.append(keywords)
        return graph.forward

    received = []
    with lazybwd.enable(max_variants=2):
        assert default_backend() == "lazybwd"
        assert backend_of(torch.compile(Net(), backend="aot_eager")) == "aot_eager"
        torch.compile(double, backend=custom)(torch.ones(2))
    assert received == [{}]


def test_default_only_leaves_a_named_inductor_alone():
    with lazybwd.enable(default_only=True):
        for compile in (torch.compile, imported_earlier):
            assert backend_of(compile(Net())) == "lazybwd"
            assert backend_of(compile(dynamic=True)(Net())) == "lazybwd"
            assert backend_of(compile(Net(), backend="inductor")) == "inductor"
            assert backend_of(compile(backend="inductor")(Net())) == "inductor"
    assert default_backend() == "inductor"


if hasattr(torch.compiler, "set_default_backend"):

    @pytest.mark.parametrize("default_only", [False, True])
    def test_none_asks_for_the_default_backend(default_only):
        with lazybwd.enable(default_only=default_only):
            assert backend_of(torch.compile(Net(), backend=None)) == "lazybwd"

    @pytest.mark.parametrize("default_only", [False, True])
    def test_a_default_backend_set_earlier_comes_back(default_only):
        torch.compiler.set_default_backend("aot_eager")
        try:
            with lazybwd.enable(default_only=default_only):
                assert default_backend() == "lazybwd"
            assert default_backend() == "aot_eager"
        finally:
            torch.compiler.set_default_backend(None)


@pytest.mark.parametrize("backend", [{}, {"backend": "inductor"}, {"backend": "lazybwd"}])
def test_our_options_join_a_mode(monkeypatch, backend):
    backend_calls = record_backend_calls(monkeypatch)
    with lazybwd.enable(max_variants=4):
        torch.compile(double, mode="max-autotune", **backend)(torch.ones(2))
    assert backend_calls == [("lazybwd", {"mode": "max-autotune", "options": {"max_variants": 4}})]


def test_a_calls_own_options_win(monkeypatch):
    backend_calls = record_backend_calls(monkeypatch)
    options = {"max_variants": 2, "epilogue_fusion": False}
    with lazybwd.enable(max_variants=4, repartition=False):
        torch.compile(double, backend="inductor", options=options)(torch.ones(2))
        lazybwd.compile(lambda x: x + 1, options=options)(torch.ones(2))
    assert backend_calls == [("lazybwd", {"options": {**options, "repartition": False}})] * 2
    assert options == {"max_variants": 2, "epilogue_fusion": False}


def test_equal_rerouted_compiles_share_their_graph(monkeypatch):
    backend_calls = record_backend_calls(monkeypatch)
    for _ in range(2):
        with lazybwd.enable(max_variants=4):
            torch.compile(double)(torch.ones(2))
    assert len(backend_calls) == 1


def test_nested_calls_inherit_and_unwind(monkeypatch):
    backend_calls = record_backend_calls(monkeypatch)
    with lazybwd.enable(backend=DEBUG, max_variants=4, repartition=False):
        with lazybwd.enable(max_variants=2):
            torch.compile(double)(torch.ones(2))
        torch.compile(double)(torch.ones(2))
    assert backend_calls == [
        (DEBUG, {"options": {"max_variants": 2, "repartition": False}}),
        (DEBUG, {"options": {"max_variants": 4, "repartition": False}}),
    ]
    assert default_backend() == "inductor"


def test_handles_are_undone_in_any_order_and_more_than_once():
    first, second = lazybwd.enable(backend=DEBUG), lazybwd.enable()
    first.disable()
    first.disable()
    assert default_backend() == "lazybwd"
    second.disable()
    assert default_backend() == "inductor"


def test_disable_undoes_every_call():
    with lazybwd.enable():
        lazybwd.enable(default_only=True)
        lazybwd.disable()
        assert default_backend() == "inductor"


def test_an_exception_leaves_the_block_and_undoes_it():
    with pytest.raises(KeyError), lazybwd.enable():
        raise KeyError
    assert default_backend() == "inductor"


def test_it_applies_on_every_thread():
    backends = []
    with lazybwd.enable():
        thread = threading.Thread(target=lambda: backends.append(default_backend()))
        thread.start()
        thread.join()
    assert backends == ["lazybwd"]


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"max_variant": 4}, TypeError, "'max_variant'.*closest.*'max_variants'"),
        ({"keep_inputs": "always"}, ValueError, "keep_inputs"),
        ({"backend": "inductor"}, ValueError, "lazybwd_eager"),
        ({"default_only": "no"}, TypeError, "default_only"),
    ],
)
def test_a_bad_argument_fails_at_once_and_enables_nothing(keywords, error, message):
    with pytest.raises(error, match=message):
        lazybwd.enable(**keywords)
    assert default_backend() == "inductor"


def test_a_rerouted_compile_checks_its_arguments_at_once():
    with lazybwd.enable():
        with pytest.raises(ValueError, match=r"closest.*'max_autotune'"):
            torch.compile(double, options={"max_autotun": True})
        with pytest.raises(RuntimeError, match="fastest"):
            torch.compile(double, mode="fastest")


@pytest.mark.parametrize("set_collector", [gc.unfreeze, gc.freeze])
def test_it_sees_through_an_opaque_wrapper_of_torch_compile(monkeypatch, request, set_collector):
    monkeypatch.setattr(torch, "compile", lambda *args, **kwargs: imported_earlier(*args, **kwargs))
    stock_compile.cache_clear()
    gc.collect()
    set_collector()
    request.addfinalizer(gc.freeze)
    with lazybwd.enable(default_only=True):
        assert default_backend() == "lazybwd"


def test_a_compile_at_a_graph_break_is_rerouted(monkeypatch):
    backend_calls = record_backend_calls(monkeypatch)

    def outer(x):
        compiled = torch.compile(model=double)
        return torch.compiler.disable(lambda: compiled(x))() + 1

    with lazybwd.enable():
        result = torch.compile(outer, backend="eager")(torch.ones(2))
    assert result.tolist() == [3, 3]
    assert backend_calls == [("lazybwd", {})]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_eager_cond_and_flex_attention_keep_their_own_backend_and_results():
    def run():
        x = torch.linspace(-1, 1, 64).view(1, 1, 4, 16).requires_grad_()
        chosen = torch.cond(x.sum() > -1, lambda x: x.sin(), lambda x: x.cos(), (x,))
        attended = flex_attention(*[x.detach()] * 3, score_mod=lambda score, b, h, q, k: score + (q - k))
        return chosen, torch.autograd.grad(chosen.sum(), x), attended

    with lazybwd.enable(max_variants=2):
        result = run()
    assert lazybwd.stats()["regions"] == 0
    torch.testing.assert_close(result, run())


def test_importing_and_undoing_leave_pytorch_as_it_was(tmp_path):
    script = """
import torch

def snapshot():
    wrappers = torch._TorchCompileInductorWrapper, torch._TorchCompileWrapper
    return torch.compile, dict(torch.compile.__kwdefaults__), [dict(vars(cls)) for cls in wrappers]

before = snapshot()
import lazybwd
assert snapshot() == before
with lazybwd.enable(max_variants=2), lazybwd.enable():
    assert snapshot() != before
assert snapshot() == before
assert type(torch.compile.__kwdefaults__["backend"]) in (str, type(None))
"""
    result = python("-c", script, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
