"""A head whose hooks break the graph, as those of an FSDP unit do, is compiled all the same."""

import pytest
import torch
from support import check, counts, eager, grads
from support.language_models import WIDTH, flat
from support.logit_losses import Logits
from torch import nn

pytestmark = pytest.mark.usefixtures("small_heads")


class Unit(nn.Linear):
    """FSDP gives a module a subclass too."""


class Normalised(Logits):
    def __init__(self):
        super().__init__(classes=100)
        self.norm, self.head, self.calls = nn.LayerNorm(WIDTH), Unit(WIDTH, 100), []

    def forward(self, ids):
        return self.head(self.norm(self.body(self.embed(ids))))

    def hook(self, *modules):
        for module in modules:
            module.register_forward_pre_hook(torch.compiler.disable(lambda module, _: self.calls.append(module)))
            module.register_forward_hook(torch.compiler.disable(lambda _, __, output: output * 2))
        return self


def compiled_whole(compile, model):
    return compile(model.hook(model.head), fullgraph=False)


def after_a_break_on_the_same_line(compile, model):
    return compile(model.hook(model.norm, model.head), fullgraph=False)


def compiled_in_place(compile, model):
    if compile is not eager:
        model.head.compile(backend="lazybwd_eager")
    return model.hook(model.head)


def can_compile():
    """In torch 2.11, `compile()` on a layer of PyTorch's own does nothing."""
    layer, graphs = nn.Linear(1, 1), []
    layer.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    layer(torch.ones(1))
    return bool(graphs)


@pytest.mark.parametrize("prepare", [compiled_whole, after_a_break_on_the_same_line, compiled_in_place])
def test_its_logits_are_lazy_and_its_hooks_run_once(debug, prepare):
    def program(compile):
        forward = prepare(compile, model := Normalised())
        for _ in range(2):
            flat(forward(ids := model.batch()), ids).backward()
        assert "forward" not in vars(model.head)
        return grads(model), len(model.calls)

    check(program, debug, 1e-4, reaches_backward=prepare is not compiled_in_place)
    is_compiled = prepare is not compiled_in_place or can_compile()
    assert counts("chunked_forwards", "deferred_computed") == [2 * is_compiled, 0]


def test_a_hook_that_raises_leaves_the_layer_as_it_was(debug):
    model = Normalised()
    model.head.register_forward_pre_hook(torch.compiler.disable(lambda *_: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        debug(model, fullgraph=False)(model.batch())
    assert "forward" not in vars(model.head)


def test_a_forward_of_the_users_own_is_kept(debug):
    model = Normalised()
    model.head.forward = own = torch.compiler.disable(lambda x: nn.Linear.forward(model.head, x).neg())
    torch.testing.assert_close(compiled_whole(debug, model)(ids := model.batch()), model(ids))
    assert model.head.forward is own


def test_another_backend_compiles_no_more_than_it_did(debug):
    def backend(graph, _):
        widths.extend(node.meta["example_value"].shape[-1] for node in graph.graph.nodes if node.op == "call_function")
        return graph

    widths, model = [], Normalised()
    compiled_whole(debug, model)(model.batch())
    torch.compile(model, backend=backend)(model.batch())
    assert set(widths) == {WIDTH}
