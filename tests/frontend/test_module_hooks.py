"""A module's hooks run as in eager, whenever they come and go."""

import contextlib
import copy
import gc
import pickle
import weakref

import pytest
import torch
from support import assert_same, check, eager, leaf
from support.ways_in import DEBUG, clean_slate  # noqa: F401
from torch import nn
from torch._dynamo.callback import CallbackTrigger, callback_handler
from torch.nn.modules import module as every_module

import lazybwd

pytestmark = pytest.mark.filterwarnings("ignore:Using `torch.compile.module.` when there are global hooks")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(4, 4), nn.Tanh())

    def forward(self, x):
        return self.inner(x).sin()


def doubles_output(module, inputs, output):
    return 2 * output


def triples_first(module, values, *_):
    return (3 * values[0],)


HOOKS = {
    "forward": lambda module: module.register_forward_hook(doubles_output),
    "with keywords": lambda module: module.register_forward_hook(lambda *args: args[-1] + 1, with_kwargs=True),
    "pre": lambda module: module.register_forward_pre_hook(triples_first),
    "backward": lambda module: module.register_full_backward_hook(triples_first),
    "backward pre": lambda module: module.register_full_backward_pre_hook(triples_first),
    "global": lambda _: every_module.register_module_forward_hook(doubles_output),
    "global pre": lambda _: every_module.register_module_forward_pre_hook(triples_first),
    "global backward": lambda _: every_module.register_module_full_backward_hook(triples_first),
    "global backward pre": lambda _: every_module.register_module_full_backward_pre_hook(triples_first),
}


def plainly(model):
    return torch.compile(model, backend=DEBUG)


def in_place(model):
    model.compile(backend=DEBUG)
    return model


def rerouted(model):
    with lazybwd.enable(backend=DEBUG):
        return torch.compile(model)


WAYS_IN = {
    "lazybwd.compile": lambda model: lazybwd.compile(model, backend=DEBUG),
    "enable": rerouted,
    "module.compile": in_place,
    "closure": lambda model: plainly(lambda x: model(x)),
}


@pytest.fixture(autouse=True)
def no_kind_of_global_backward_hook(monkeypatch):
    monkeypatch.setattr(every_module, "_global_is_full_backward_hook", None)


def comes_and_goes(register, pick):
    def program(compile):
        model, found = Net(), []
        forward = compile(model)
        for hooked in (False, True, False):
            with register(pick(model, forward)) if hooked else contextlib.nullcontext():
                output = forward(x := leaf(2, 4))
                found.append((output, torch.autograd.grad(output.sum(), x)))
        return found

    return program


def last_layer(model, _):
    return model.inner[1]


@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_that_is_added_after_the_first_step_runs_until_it_is_removed(hook):
    check(comes_and_goes(HOOKS[hook], last_layer), plainly)


@pytest.mark.parametrize("way_in", WAYS_IN)
@pytest.mark.parametrize("pick", [last_layer, lambda model, _: model], ids=["submodule", "root"])
def test_that_holds_for_every_way_in(way_in, pick):
    check(comes_and_goes(HOOKS["forward"], pick), WAYS_IN[way_in])


def test_that_holds_for_a_frame_without_a_graph():
    def program(compile):
        module, x = nn.Identity(), leaf(3)

        @compile
        def forward(x):
            x = module(x)
            torch._dynamo.graph_break()
            return x.sin()

        forward(x).sum().backward()
        module.register_forward_hook(doubles_output)
        return forward(x)

    check(program, plainly)


def test_that_holds_while_a_backward_is_being_compiled_elsewhere():
    with callback_handler.install_callbacks(CallbackTrigger.LAZY_BACKWARD, "0/0"):
        check(comes_and_goes(HOOKS["forward"], last_layer), plainly)


@pytest.mark.parametrize("prepends", [(False, True), (True, False)])
def test_hooks_that_are_put_back_in_another_order_run_in_that_order(prepends):
    def program(compile):
        model, x, found = Net(), leaf(2, 4), []
        forward, layer = compile(model), model.inner[1]
        for prepend in prepends:
            with HOOKS["forward"](layer), layer.register_forward_hook(lambda *args: args[-1] + 1, prepend=prepend):
                found.append(torch.autograd.grad(forward(x).sum(), x))
        return found

    check(program, plainly)


@pytest.mark.limit("Hooks on a nested compiled module")
def test_a_hook_on_a_compiled_module_runs_inside_another():
    def program(compile):
        inner, x = compile(Net()), leaf(2, 4)
        outer = compile(lambda x: inner(x).cos())
        outer(x).sum().backward()
        inner.register_forward_hook(doubles_output)
        return outer(x)

    check(program, plainly)


def stock_on_one_batch(model):
    compiled = torch.compile(model, backend="aot_eager")
    return lambda x: compiled(x * 0)


def test_stock_is_left_to_skip_a_late_hook():
    check(comes_and_goes(HOOKS["forward"], last_layer), plainly)
    before, hooked, _ = comes_and_goes(HOOKS["forward"], last_layer)(stock_on_one_batch)
    assert_same(hooked[0], before[0])


@pytest.mark.parametrize("duplicate", [eager, copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
@pytest.mark.parametrize("way_in", [plainly, rerouted, WAYS_IN["lazybwd.compile"]])
def test_a_compiled_module_has_its_models_name(way_in, duplicate):
    assert duplicate(way_in(Net()))._get_name() == "Net"
    assert duplicate(torch.compile(Net(), backend="aot_eager"))._get_name() == "OptimizedModule"


def test_what_is_added_to_a_compiled_module_does_not_keep_it_alive():
    gc.disable()
    try:
        reference = weakref.ref(plainly(Net()))
        assert reference() is None
    finally:
        gc.enable()


def add_hook_that_requires_grad(module):
    def make_inputs_require_grads(module, input, output):
        output.requires_grad_(True)

    return module.register_forward_hook(make_inputs_require_grads)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_another_copy_of_the_hook_that_requires_a_gradient_compiles_nothing(is_frozen):
    def program(compile):
        torch.manual_seed(0)
        model, x, found, handles = Net().requires_grad_(not is_frozen), torch.randn(2, 4), [], []
        fn = compile(model)

        def note():
            found.append(((y := fn(x)).detach(), torch.tensor(y.requires_grad)))
            return lazybwd.stats()["regions"]

        regions = set()
        for _ in range(12):
            handles.append(add_hook_that_requires_grad(model.inner[0]))
            regions.add(note())
        assert len(regions) == 1
        for kind in ("forward", "forward_pre"):
            hook = doubles_output if kind == "forward" else triples_first
            with getattr(model.inner[0], f"register_{kind}_hook")(hook):
                note()
            note()
        for handle in handles:
            handle.remove()
        note()
        return found

    assert_same(program(lambda model: torch.compile(model, backend=DEBUG)), program(eager))
