"""While hooks watch parameters or saved tensors, the backward runs in stages, and they see it as in eager."""

import copy
import weakref
from unittest import mock

import pytest
import torch
from support import Heads, check, counts, eager, grads, leaf, memory, mlp, reasons, step_in_hooks, variants
from torch import nn
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import lazybwd

pytestmark = pytest.mark.usefixtures("at_any_size")


def hooked(model, hook=lambda _: None):
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(hook)
    return model


def test_an_optimiser_in_hooks_holds_about_one_gradient_and_equal_layers_compile_once(unpadded, monkeypatch):
    monkeypatch.undo()

    def program(compile):
        model, x = step_in_hooks(mlp(256, 8), lr=0.1), torch.randn(4, 256)
        fn = compile(model)
        fn(x).square().sum().backward()
        assert memory(lambda: fn(x).square().sum().backward()).peak < 1.5 * model[0].weight.nbytes
        return list(model.parameters())

    before = torch._dynamo.utils.counters["inductor"]["fxgraph_cache_miss"]
    check(program, unpadded, 1e-4)
    assert [variant["stages"] for variant in variants()] == [8]
    assert torch._dynamo.utils.counters["inductor"]["fxgraph_cache_miss"] - before <= 4
    assert "2 calls, in 8 stages" in lazybwd.explain().details()


@pytest.mark.parametrize("kind", ["register_hook", "register_post_accumulate_grad_hook", "node"])
def test_hooks_are_called_in_eagers_order(debug, kind):
    def program(compile):
        model, order, kept = nn.Sequential(*mlp(8, 3), nn.LayerNorm(8), nn.Linear(8, 8, bias=False)), [], []
        for name, parameter in model.named_parameters():
            kept.append(get_gradient_edge(parameter).node)
            register = kept[-1].register_hook if kind == "node" else getattr(parameter, kind)
            register(lambda *_, name=name: order.append(name))
        compile(model)(torch.randn(4, 8)).sum().backward()
        return order, grads(model)

    check(program, debug)
    assert counts("staged_backwards") == [1]


class Awkward(nn.Module):
    """Its first weight is read at both ends, its offset's gradient is passed on as it is, and a part is recomputed."""

    def __init__(self):
        super().__init__()
        self.layers, self.offset, self.gain = mlp(8, 4), nn.Parameter(torch.randn(4, 8)), nn.Parameter(torch.randn(8))

    def forward(self, x):
        hidden = self.layers[:4](x) + self.offset
        hidden = hidden + checkpoint(self.layers[4:], (hidden * self.gain).sin(), use_reentrant=False)
        return hidden @ self.layers[0].weight


def test_a_hook_may_change_its_weight_and_its_gradient_without_a_trace(both):
    def step(parameter):
        parameter.data.sub_(parameter.grad.mul_(0.1))
        parameter.grad = None

    def program(compile):
        model, x = hooked(Awkward(), step), leaf(4, 8)
        fn = compile(model)
        for _ in range(2):
            fn(x).mean().backward()
        return list(model.parameters()), x.grad

    check(program, both)
    assert variants()[0]["stages"] > 3


def test_convolutions_of_a_dynamic_batch_run_in_stages(inductor):
    def program(compile):
        model = step_in_hooks(nn.Sequential(*(nn.Conv2d(64, 64, 3, padding=1) for _ in range(3))), lr=0.1)
        fn = compile(model)
        for rows in (3, 5):
            x = torch.randn(rows, 64, 4, 4)
            torch._dynamo.mark_dynamic(x, 0)
            fn(x).mean().backward()
        return list(model.parameters())

    check(program, inductor)
    assert counts("staged_backwards") == [2]


@pytest.mark.parametrize("unused_head", [False, True])
def test_offloaded_tensors_come_back_once_each_and_few_at_a_time(debug, unused_head):
    model, x = mlp(8, 12), torch.randn(512, 8)
    reference, fn = copy.deepcopy(model), debug(lambda x: (model(x), x.sum() * model[0].bias)[: 1 + unused_head])
    back, fetched, most = weakref.WeakSet(), [], [0]

    def fetch(stored):
        fetched.append(stored)
        tensor = stored.clone()
        back.update([tensor.untyped_storage()] if tensor.shape == x.shape else [])
        most[0] = max(most[0], len(back))
        return tensor

    with saved_tensors_hooks(torch.clone, fetch):
        y = fn(x)[0]
    y.square().mean().backward()
    reference(x).square().mean().backward()
    torch.testing.assert_close(grads(model), grads(reference))
    assert len(set(map(id, fetched))) == len(fetched) >= 12
    assert most[0] <= 3


def retained(model, loss):
    loss.backward(retain_graph=True)
    loss.backward()


def some_inputs(model, loss):
    loss.backward(inputs=[model[2].weight])


def autograd_grad(model, loss):
    return torch.autograd.grad(loss, [model[0].bias, model[4].weight])


def second_derivative(model, loss):
    sum(
        each.square().sum() for each in torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
    ).backward()


def vmapped(model, loss):
    return torch.autograd.grad(loss, list(model.parameters()), torch.arange(3.0), is_grads_batched=True)


def in_two_parts(model, loss):
    first = torch.autograd.grad(loss, model[4].weight, retain_graph=True)
    loss.backward(inputs=[model[0].weight])
    return first


def node_hook(model, loss):
    seen = []
    loss.grad_fn.next_functions[0][0].register_hook(lambda *_: seen.append(True))
    loss.backward()
    return seen


@pytest.mark.parametrize("offloaded", [False, True])
@pytest.mark.parametrize(
    "backward", [retained, some_inputs, autograd_grad, second_derivative, vmapped, in_two_parts, node_hook]
)
def test_any_backward_may_follow_a_forward_in_stages(debug, backward, offloaded):
    def program(compile):
        seen = []
        model = hooked(mlp(8, 3), lambda parameter: seen.append(parameter.grad.clone()))
        with torch.autograd.graph.save_on_cpu() if offloaded else torch.enable_grad():
            loss = compile(model)(torch.randn(4, 8)).sum()
        return backward(model, loss), grads(model), len(seen)

    check(program, debug)


def test_stages_add_in_place_under_a_checkpoint_and_a_lost_bet(debug):
    def program(compile):
        seen = []
        model = hooked(Heads(), lambda parameter: seen.append(parameter.grad.clone()))
        fn = compile(model)
        for head in [0] * 10 + [1]:
            fn(torch.randn(256, 32))[head].square().mean().backward()
        checkpoint(fn, torch.randn(256, 32), use_reentrant=False)[1].mean().backward()
        return seen

    check(program, debug)
    assert counts("plans", "staged_backwards") == [2, 12]
    assert any(variant["stages"] > 1 and variant["added_in_place"] for variant in variants())


def test_a_hook_may_clear_a_grad_that_a_later_stage_would_add_into(debug):
    def program(compile):
        model = mlp(8, 3)
        fn = compile(model)
        hook = model[4].weight.register_post_accumulate_grad_hook
        for clears in (False, False, True):
            with hook((lambda _: model[0].zero_grad()) if clears else lambda _: None):
                fn(torch.randn(4, 8)).sum().backward()
        return grads(model)

    check(program, debug)


@pytest.mark.parametrize("compile", ["eager", "debug"])
def test_a_hook_that_changes_what_a_later_stage_reads_is_an_error_as_in_eager(debug, compile):
    model = mlp(8, 3)
    model[4].weight.register_post_accumulate_grad_hook(lambda _: (model[2].weight.detach().add_(1), None)[1])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        {"eager": eager, "debug": debug}[compile](model)(torch.randn(4, 8)).sum().backward()


def test_an_error_in_a_hook_frees_the_later_stages(debug):
    model = hooked(mlp(64, 4), lambda _: 1 // 0)
    fn, x = debug(model), torch.randn(512, 64)

    def fail():
        with pytest.raises(ZeroDivisionError):
            fn(x).sum().backward()

    fail()
    assert memory(fail).held < x.nbytes


def test_without_hooks_nothing_is_split_and_a_checkpoint_is_no_hook(debug):
    fn = debug(mlp(8, 3), options={"fuse_accumulation": False})
    for forward in (fn, lambda x: checkpoint(fn, x, use_reentrant=False)):
        forward(leaf(4, 8)).sum().backward()
    assert (counts("variants", "staged_backwards"), reasons("not_staged")) == ([1, 0], "")


class Counts(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, counter):
        ctx.counter = counter
        return x * 1

    @staticmethod
    def backward(ctx, tangent):
        ctx.counter.add_(1)
        return tangent, None


@pytest.mark.parametrize(
    ("reason", "options", "between"),
    [
        ("stages is off", {"stages": False}, lambda hidden, _: hidden),
        ("max_variants=1", {"max_variants": 1}, lambda hidden, _: hidden),
        ("mutations", {}, lambda hidden, extra: Counts.apply(hidden, extra[0])),
        ("shares memory with a weight", {}, lambda hidden, extra: hidden * extra[1]),
    ],
)
def test_the_report_says_why_a_watched_backward_ran_in_one_piece(debug, reason, options, between):
    def program(compile):
        model = hooked(mlp(8, 3))
        fn = compile(lambda x, extra: model[2:](between(model[:2](x), extra)), options=options)
        fn(torch.randn(4, 8), (torch.zeros(()), model[4].weight.detach()[1])).sum().backward()
        return grads(model)

    check(program, debug)
    assert counts("staged_backwards") == [0]
    assert reason in reasons("not_staged")


def test_a_hook_that_comes_while_compiles_are_forbidden_waits_for_its_stages(debug):
    model = mlp(8, 3)
    fn = debug(model, options={"fuse_accumulation": False})
    fn(leaf(4, 8)).sum().backward()
    hooked(model)
    with torch.compiler.set_stance("fail_on_recompile"):
        fn(leaf(4, 8)).sum().backward()
    assert counts("variants", "staged_backwards") == [1, 0]
    fn(leaf(4, 8)).sum().backward()
    assert counts("variants", "staged_backwards") == [2, 1]


def test_stages_that_do_not_compile_fall_back_to_one_piece(debug):
    def program(compile):
        model = hooked(mlp(8, 3))
        compile(model)(torch.randn(4, 8)).sum().backward()
        return grads(model)

    broken = mock.patch("lazybwd.stages.staged.into_pieces", side_effect=ValueError("broken"))
    with broken, pytest.warns(lazybwd.FallbackWarning, match="in one piece.*broken"):
        check(program, debug)


def test_a_second_derivative_through_a_random_operator_reaches_the_hooks(debug):
    """The derivative is traced as if its tangent needed a gradient."""

    def program(compile):
        model, x = hooked(nn.Sequential(nn.Dropout(), *mlp(8, 3))), leaf(4, 8)
        (slope,) = torch.autograd.grad(compile(lambda x: model(x).square().mean())(x), x, create_graph=True)
        slope.square().sum().backward()
        return grads(model)

    check(program, debug)
