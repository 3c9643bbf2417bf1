"""A backward adds into `.grad` by itself only where nobody could tell, and says why it did not."""

from unittest import mock

import pytest
import torch
from support import Heads, check, counts, eager, grads, leaf, mlp, reasons, variants
from torch.autograd.graph import get_gradient_edge

import lazybwd

pytestmark = pytest.mark.usefixtures("at_any_size")


def trained(compile, steps=2, **options):
    """A model that has accumulated, and the function that gives its next loss."""
    model = mlp(8, 2)
    fn = compile(model, options=options)

    def loss():
        return fn(torch.randn(4, 8)).square().sum()

    for _ in range(steps):
        loss().backward()
    return model, loss


def test_grad_keeps_its_object_its_address_and_its_strides_and_gets_a_new_version(both):
    def program(compile):
        model, loss = trained(compile)
        before = [(p.grad, p.grad.data_ptr(), p.grad.stride(), p.grad._version) for p in model.parameters()]
        loss().backward()
        for p, (grad, address, stride, version) in zip(model.parameters(), before):
            assert (p.grad is grad, grad.data_ptr(), grad.stride(), grad._version > version) == (
                True,
                address,
                stride,
                True,
            )
        return grads(model)

    check(program, both)
    assert [variant["added_in_place"] for variant in variants()] == [[], ["0.weight", "0.bias", "2.weight", "2.bias"]]
    assert "Added in place: 0.weight; 0.bias" in lazybwd.explain().details()


def tensor_hook(model, loss, seen):
    model[0].weight.register_hook(lambda gradient: seen.append(gradient.clone()) or -gradient)
    loss.backward()


def accumulator_hook(model, loss, seen):
    get_gradient_edge(model[0].weight).node.register_hook(lambda _, gradients: seen.append(gradients[0].clone()))
    loss.backward()


def post_accumulate_hook(model, loss, seen):
    model[0].weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.clone()))
    loss.backward()


def autograd_grad(model, loss, seen):
    seen += torch.autograd.grad(loss, list(model.parameters()))


def some_inputs(model, loss, _):
    loss.backward(inputs=[model[2].weight])


def create_graph(model, loss, seen):
    loss.backward(create_graph=True)
    seen += [parameter.grad.requires_grad for parameter in model.parameters()]


def twice(_, loss, __):
    loss.backward(retain_graph=True)
    loss.backward()


def anomaly_mode(_, loss, __):
    with torch.autograd.set_detect_anomaly(True):
        loss.backward()


def given(**make):
    """Replaces the first weight's `.grad`."""
    ((name, make_grad),) = make.items()

    def change(model, loss, seen):
        model[0].weight.grad = make_grad(model)
        loss.backward()
        seen.append(model[0].weight.grad.is_sparse or model[0].weight.grad.stride())

    change.__name__ = name
    return change


def in_one_buffer(step):
    def change(model, loss, seen):
        seen.append(flat := torch.ones(200))
        model[0].weight.grad, model[2].weight.grad = (flat[start : start + 64].view(8, 8) for start in (1, 1 + step))
        loss.backward()

    change.__name__ = f"in_one_buffer_{step}_apart"
    return change


CHANGES = [
    (tensor_hook, "a hook is given"),
    (accumulator_hook, "a hook is given"),
    (post_accumulate_hook, None),
    (autograd_grad, "autograd.grad"),
    (some_inputs, None),
    (create_graph, None),
    (twice, None),
    (anomaly_mode, "anomaly"),
    (given(cleared=lambda _: None), "a single backward"),
    (given(shared=lambda model: model[2].weight.grad), "another purpose"),
    (given(transposed=lambda _: torch.ones(8, 8).t()), "other strides"),
    (given(sparse=lambda _: torch.eye(8).to_sparse()), "sparse"),
    (given(with_a_history=lambda _: leaf(8, 8) * 2), "history"),
    (in_one_buffer(64), None),
    (in_one_buffer(32), "share memory"),
]


@pytest.mark.filterwarnings("ignore:Using backward", "ignore:grad and param do not obey")
@pytest.mark.parametrize(("change", "reason"), CHANGES, ids=[change.__name__ for change, _ in CHANGES])
def test_a_change_after_the_forward_gives_eagers_result(debug, change, reason):
    def program(compile):
        (model, loss), seen = trained(compile), []
        change(model, loss(), seen)
        return seen, grads(model)

    check(program, debug)
    assert reason in reasons("not_added") if reason else not reasons("not_added")


USES = {
    "our tangent": lambda fn, w: fn(w, torch.ones(8, 8)).backward(w.grad),
    "an alias as our tangent": lambda fn, w: fn(w, torch.ones(8, 8)).backward(w.grad.detach()),
    "our input": lambda fn, w: fn(w, w.grad.detach()).sum().backward(),
    "a later tangent": lambda fn, w: torch.autograd.backward([w * 2, fn(w, torch.ones(8, 8)).sum()], [w.grad, None]),
    "saved upstream": lambda fn, w: ((w * w.grad).sum() + fn(w, torch.ones(8, 8)).sum()).backward(),
}


@pytest.mark.parametrize("use", USES)
def test_a_grad_that_the_backward_also_reads_is_read_before_it_is_written(debug, use):
    def program(compile):
        w, fn = leaf(8, 8), compile(lambda w, x: (x @ w).tanh() @ w + x * w)
        for _ in range(2):
            fn(w, torch.randn(8, 8) / 8).mean().backward()
        USES[use](fn, w)
        return w.grad

    check(program, debug, 1e-4)
    assert "another purpose" in reasons("not_added")


def test_a_hook_on_the_regions_node_is_given_every_gradient(debug):
    w, seen = leaf(8, 8), []
    w.grad = torch.zeros(8, 8)
    y = debug(lambda w: w @ w)(w)
    y.grad_fn.register_hook(lambda gradients, _: seen.extend(gradients))
    y.sum().backward()
    torch.testing.assert_close(seen, [w.grad])


def test_an_unused_head_keeps_its_grad_through_a_later_plan_and_a_lost_bet(debug):
    def program(compile):
        model, found = Heads(), []
        fn = compile(model, options={"unused_gradients": "none"})
        for step, head in enumerate([0] * 10 + [1, 1, 0]):
            if step % 4 == 0:
                model.zero_grad(set_to_none=step % 8 == 0)
            fn(torch.randn(256, 32))[head].square().mean().backward()
            found.append(grads(model))
        return found

    check(program, debug)
    assert counts("plans", "replays") == [2, 0]
    assert counts("bytes_added_in_place")[0] > 0


def test_zeros_are_not_added_on_top_for_an_unused_output(debug):
    def program(compile):
        model, seen = Heads(), []
        fn = compile(model, options={"unused_gradients": "zeros"})
        model.trunk[0].weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.clone()))
        for _ in range(3):
            fn(torch.randn(4, 32))[0].sum().backward()
        return seen

    check(program, debug)
    assert variants()[-1]["added_in_place"][0] == "trunk.0.weight"


def test_a_grad_scaler_skips_the_step_whose_second_micro_batch_overflows(debug):
    def program(compile):
        model, loss = trained(compile, steps=0)
        optimiser, scaler = torch.optim.SGD(model.parameters(), lr=0.1), torch.amp.GradScaler("cpu", init_scale=64)
        for factors in [(1, 1), (1, torch.inf), (1, 1)]:
            for factor in factors:
                scaler.scale(loss() * factor).backward()
            scaler.step(optimiser)
            scaler.update()
            optimiser.zero_grad()
        return list(model.parameters()), scaler.get_scale()

    check(program, debug)
    assert counts("bytes_added_in_place")[0] > 0


def test_other_subsets_compile_when_they_repeat_and_only_up_to_the_bound(debug):
    def program(compile):
        (model, loss), sizes = trained(compile, max_variants=2), []
        for cleared in (0, 0, 2, 2, 2):
            model[cleared].weight.grad = None
            loss().backward()
            sizes.append(len(variants()))
        assert compile is eager or sizes == [2, 3, 3, 3, 3]
        return grads(model)

    check(program, debug)
    assert "max_variants=2 is used up" in reasons("not_added")


def test_nothing_is_compiled_for_it_while_compiles_are_forbidden(debug):
    _, loss = trained(debug, steps=1)
    with torch.compiler.set_stance("fail_on_recompile"):
        loss().backward()
    assert (counts("variants"), reasons("not_added")) == ([1], "compiling was not allowed")
    loss().backward()
    assert variants()[1]["added_in_place"]


def test_a_failed_compile_falls_back_once(debug):
    def program(compile):
        model, loss = trained(compile, steps=1)
        with mock.patch("lazybwd.compiler.variant.build", side_effect=ValueError("broken")) as build:
            for _ in range(2):
                loss().backward()
        assert build.call_count == (compile is not eager)
        return grads(model)

    with pytest.warns(lazybwd.FallbackWarning, match="autograd adds the gradients.*broken"):
        check(program, debug)


def test_the_option_switches_it_off(debug):
    trained(debug, fuse_accumulation=False)
    assert counts("variants", "bytes_added_in_place") == [1, 0]
    assert "Not added in place, because fuse_accumulation is off: 0.weight" in lazybwd.explain().details()


def test_small_gradients_are_left_to_autograd(debug, monkeypatch):
    monkeypatch.undo()
    trained(debug)
    assert (counts("variants"), reasons("not_added")) == ([1], "they are too small to gain")
