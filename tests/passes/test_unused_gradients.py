"""What eager never reaches is None, and costs nothing."""

import pytest
import torch
import torch.nn.functional as F
from support import Heads, assert_same, backwards_served, check, forwards_by_plan, grads, leaf, memory, operators_run
from support.cases import on_both

import lazybwd


def test_an_unused_head_gets_none_and_runs_nothing(both):
    def program(compile):
        model, x = Heads(), torch.randn(8, 32)
        fn = compile(model)
        fn(x)[0].sum().backward()
        loss = fn(x)[0].sum()
        return operators_run(loss.backward).count("aten::mm"), grads(model)

    check(program, both)


def test_no_zeros_are_allocated(inductor):
    fn, x = inductor(lambda x: (x.sum(), x[:, None] * torch.arange(500))), leaf(100)
    fn(x)[0].backward()
    assert memory(fn(x)[0].backward).allocated <= 2 * x.nbytes
    assert lazybwd.stats()["zero_bytes_not_allocated"] == 2 * 500 * x.nbytes


def test_an_unused_output_with_an_infinite_slope_gives_no_nan(both):
    def program(compile):
        x = torch.zeros(3, requires_grad=True)
        return torch.autograd.grad(compile(lambda x: (x + 1, x.sqrt()))(x)[0].sum(), x)

    check(program, both)


def test_the_zeros_option_gives_zeros_without_the_dead_work(debug):
    model, x = Heads(), torch.randn(8, 32)
    fn = debug(model, options={"unused_gradients": "zeros"})
    fn(x)[0].sum().backward()
    assert all(gradient is not None and not gradient.any() for gradient in grads(model.side))
    assert_same(grads(model.trunk), torch.autograd.grad(model(x)[0].sum(), list(model.trunk.parameters())))
    assert operators_run(fn(x)[0].sum().backward).count("aten::mm") == 3


def test_none_passes_through_a_graph_break_and_eager_code(debug):
    def two_regions(x, w):
        a, b = x.sin(), w.cos()
        torch._dynamo.graph_break()
        return a * 2, b * 3

    def program(compile):
        x, w = leaf(3), leaf(3)
        compile(two_regions, fullgraph=False)(x, w * 2)[0].sum().backward()
        return x.grad, w.grad

    check(program, debug)
    assert backwards_served() == 2


def test_module_and_tensor_hooks_see_what_they_see_in_eager(debug):
    def program(compile):
        model, seen, x = Heads(), [], leaf(8, 32)
        model.main.register_full_backward_hook(lambda _, inputs, outputs: seen.append((inputs, outputs)))
        model.trunk.register_forward_hook(lambda _, inputs, output: output * 2)
        main, _ = compile(model, fullgraph=False)(x)
        main.register_hook(lambda tangent: tangent.t().contiguous().t() * 3)
        main.sum().backward()
        return seen, x.grad, grads(model)

    check(program, debug)


class Affine(torch.autograd.Function):
    """Zeros in do not give zeros out."""

    @staticmethod
    def forward(ctx, x, y):
        return x * 2, y * 3

    @staticmethod
    def backward(ctx, first, second):
        return first + 1, second.exp()


class Auxiliary(torch.autograd.Function):
    """Its second gradient needs no tangent."""

    @staticmethod
    def forward(ctx, x, loss):
        return x * 1

    @staticmethod
    def backward(ctx, tangent):
        return tangent, torch.ones(())


@on_both("used", [0, 1, 2, 3, 4], inductor=[3])
def test_gradients_follow_autograd_and_not_data_flow(both, used):
    def heads(x, y, z):
        return x.sin(), *Affine.apply(x, y), Auxiliary.apply(x, (y * z).sum()), z.floor() + y

    def program(compile):
        inputs = leaf(3), leaf(3), leaf(3)
        return torch.autograd.grad(compile(heads)(*inputs)[used].sum(), inputs, allow_unused=True)

    check(program, both)


@on_both("dynamic", [False, True], inductor=[True])
def test_unused_parts_of_one_operator(both, dynamic):
    def program(compile):
        x = leaf(4, 6)
        outputs = compile(lambda x: (*(p.exp() for p in x.chunk(2, 1)), *torch.std_mean(x, 0)), dynamic=dynamic)(x)
        return torch.autograd.grad(outputs[1].sum() + outputs[3].sum(), x)

    check(program, both)


def test_the_gradients_of_a_convolution_that_nobody_wants_are_not_computed(debug):
    model, x = torch.nn.Conv2d(16, 16, 5), leaf(1, 16, 5, 5)
    fn, tangent = debug(model), torch.randn(1, 16, 1, 1)
    fn(x).backward(tangent, inputs=[x])
    y = fn(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profiler:
        gradient = torch.autograd.grad(y, x, tangent)
    assert_same(gradient, torch.autograd.grad(model(x), x, tangent))
    masks = [event.concrete_inputs[-1] for event in profiler.events() if event.name == "aten::convolution_backward"]
    assert masks == [[True, False, False]]
    assert lazybwd.explain().regions[0]["plans"][0]["variants"][0]["no_gradient"] == ["weight", "bias"]


def test_an_input_that_no_output_depends_on_is_not_visited(debug):
    x, w = leaf(3), leaf(3)
    scale = w.exp()
    scale.sum().backward()
    debug(lambda x, scale: x * scale.detach())(x, scale).sum().backward()
    assert_same(x.grad, scale.detach())
    assert backwards_served() == 1


def test_mutated_inputs_and_outputs_that_are_views(both):
    def step(x, state):
        state.mul_(x)
        hidden = x.sin()
        return hidden[1:], hidden[:, 0], x.cos(), x.t()

    def program(compile):
        fn, results = compile(step), []
        for pick in (lambda o, s: s, lambda o, s: o[1], lambda o, s: o[3]):
            x, start = leaf(3, 4), leaf(3, 4)
            state = start.clone()
            results += torch.autograd.grad(pick(fn(x, state), state).sum(), (x, start), allow_unused=True)
        return results

    check(program, both)


def test_mutated_inputs_that_share_memory(debug):
    def step(a, b, w):
        a.mul_(2)
        return (b * w).sin(), w.cos()

    def program(compile):
        x, w = leaf(6), leaf(4)
        base = x.clone()
        return torch.autograd.grad(compile(step)(base[:4], base[2:], w)[0].sum(), (x, w))

    check(program, debug)


@pytest.mark.parametrize("tied", [False, True])
def test_a_language_model_with_unused_logits_holds_no_spare_vocabulary_sized_tensor(inductor, tied):
    table, ids = leaf(4096, 64), torch.randint(4096, (64,))
    head = table if tied else leaf(4096, 64)

    def language_model(table, head):
        logits = F.embedding(ids, table).tanh() @ head.t() / 8
        return F.cross_entropy(logits, ids), logits

    fn, shared = inductor(lambda table, head: language_model(table, table if tied else head)), (table, head)
    assert_same(*(torch.autograd.grad(f(*shared)[0], shared) for f in (fn, language_model)))
    assert memory(lambda: torch.autograd.grad(fn(*shared)[0], shared)).peak < 2.2 * table.nbytes
    assert backwards_served() == 2


@pytest.mark.parametrize(
    "operator",
    [lambda b, a: torch.triangular_solve(b, a)[::-1], lambda b, a: torch._foreach_sin([b, a])],
    ids=["zeros", "none"],
)
def test_an_operator_of_several_outputs_decides_between_zeros_and_none(debug, operator):
    def program(compile):
        inputs = leaf(3, 3), leaf(3, 3)
        return torch.autograd.grad(compile(operator)(*inputs)[0].sum(), inputs, allow_unused=True)

    check(program, debug)


@pytest.mark.parametrize(("option", "received"), [("none", None), ("zeros", torch.zeros(3))])
@pytest.mark.limit("A hook far upstream of an unused input")
def test_a_hook_further_upstream_gets_none_unless_zeros_are_asked_for(debug, option, received):
    upstream, seen = leaf(3) * 2, []
    upstream.register_hook(seen.append)
    fn = debug(lambda x, h: (x.sin(), h.cos()), options={"unused_gradients": option})
    fn(leaf(3), upstream + 1)[0].sum().backward()
    assert_same(seen, [received])
    assert backwards_served() == 1


@pytest.mark.parametrize("used", range(5))
def test_repeated_passed_through_and_integer_outputs(debug, used):
    def heads(x, w):
        y = (x * w).sin()
        return y, y, x, w.t(), (w * 2).split(1)[0], None, x.argmax(), y.detach(), 3

    def program(compile):
        x, w = leaf(2, 3), leaf(2, 3)
        y = compile(heads)(x, w)[used]
        first = torch.autograd.grad(y.square().sum(), (x, w), allow_unused=True, create_graph=True)
        total = sum(each.square().sum() for each in first if each is not None)
        return first, torch.autograd.grad(total, (x, w), allow_unused=True)

    # The gradient of an input, or of a view of one, goes around the region.
    check(program, debug, 1e-4, reaches_backward=used not in (2, 3))
    assert forwards_by_plan()[0] == 1
