"""Higher derivatives through a custom `autograd.Function` are eager's, or an error that names it."""

import contextlib
import types

import pytest
import torch
from support import SETTLING_STEPS, check, leaf, residual_forwards
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

import lazybwd


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, tangent):
        return 3 * tangent * ctx.saved_tensors[0] ** 2


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.exp()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx, tangent):
        return tangent * ctx.saved_tensors[0]


class Holds(torch.autograd.Function):
    """Its input and its output have a history in the backward, and its two intermediates have none."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.cos())
        ctx.x, ctx.y, ctx.other = x, x.sin(), x.tanh()
        return ctx.y

    @staticmethod
    def backward(ctx, tangent):
        return tangent * ctx.saved_tensors[0] * ctx.x * ctx.y * ctx.other


class Several(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scale, x, unused, w):
        sine, sign, product = x.sin(), x.sign(), x * w * scale
        ctx.mark_non_differentiable(sign)
        ctx.save_for_backward(x, w, sign, product)
        ctx.scale = scale
        return sine, sign, product

    @staticmethod
    def backward(ctx, of_sine, _, of_product):
        x, w, sign, product = ctx.saved_tensors
        return None, of_sine * x.cos() * sign + of_product * w * ctx.scale, None, of_product * product


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, tangent):
        return -tangent


class Nests(torch.autograd.Function):
    """Only its own backward shows that `Reverse` is there."""

    @staticmethod
    def forward(ctx, x, options):
        y = Exp.apply(x)
        ctx.save_for_backward(x, None, y)
        ctx.shape, ctx.rows, ctx.options = x.shape, 2 * len(x), options
        return y.flatten()

    @staticmethod
    def backward(ctx, tangent):
        x, _, y = ctx.saved_tensors
        slope = Cube.apply(Reverse.apply(x)) * y * ctx.options["gain"] / ctx.rows
        return tangent.reshape(ctx.shape) * slope if ctx.needs_input_grad[0] else None, None


class Sine(torch.autograd.Function):
    """Its backward calls the Function itself."""

    @staticmethod
    def forward(ctx, x, turns):
        ctx.save_for_backward(x)
        ctx.turns = turns
        return (x + turns * torch.pi / 2).sin()

    @staticmethod
    def backward(ctx, tangent):
        return 2 * tangent * Sine.apply(ctx.saved_tensors[0], ctx.turns + 1), None


class PartlyWithoutGrad(Cube):
    @staticmethod
    def backward(ctx, tangent):
        (x,) = ctx.saved_tensors
        with torch.no_grad():
            constant = x.cos()
        return tangent * constant * x


class AsksForGradMode(Cube):
    @staticmethod
    def backward(ctx, tangent):
        return tangent * ctx.saved_tensors[0] ** (3 if torch.is_grad_enabled() else 2)


class AsksForHistory(Cube):
    @staticmethod
    def backward(ctx, tangent):
        square = ctx.saved_tensors[0] ** 2
        return tangent * (square.sin() if square.requires_grad else square)


class Linear(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x @ x.t() @ x

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, tangent):
        (x,) = ctx.saved_tensors
        return tangent.contiguous() @ (x.t() @ x)


def cubed(x):
    return Cube.apply(x)


def several(x):
    sine, sign, product = Several.apply(0.5, x, "text", x.cos())
    return sine * sign + product


CASES = {
    "saved_input": Cube.apply,
    "saved_output": Exp.apply,
    "attributes": Holds.apply,
    "several_outputs": several,
    "returns_its_input": lambda x: Reverse.apply(x).sin(),
    "autocast": Linear.apply,
    "checkpointed": lambda x: checkpoint(lambda x: Cube.apply(Exp.apply(x)), x, use_reentrant=False),
    "nested_region": torch.compiler.nested_compile_region(lambda x: Cube.apply(x)),
}
USE_AUTOGRAD = {
    "nested": lambda x: Nests.apply(x, {"gain": 2}).view_as(x),
    "recursive": lambda x: Sine.apply(x, 0),
    "no_grad": PartlyWithoutGrad.apply,
    "grad_mode": AsksForGradMode.apply,
    "requires_grad": AsksForHistory.apply,
}


def derivatives(fn, x, order=2):
    """Each but the last has `create_graph=True`."""
    found = [fn(x)]
    for left in reversed(range(order)):
        found += torch.autograd.grad(found[-1].sin().sum(), x, create_graph=bool(left))
    return found


def point(*shape):
    return (torch.rand(*shape, dtype=torch.double) - 0.3).requires_grad_()


@pytest.mark.parametrize("case", CASES)
def test_a_second_derivative_through_a_custom_function(debug, case):
    check(lambda compile: derivatives(compile(lambda x: CASES[case](x * 2) + x.sin()), point(3, 2)), debug)


def uncompiled(name=""):
    return pytest.warns(lazybwd.FallbackWarning, match=f"uncompiled, because the backward of {name}.* uses autograd")


@pytest.mark.parametrize("case", USE_AUTOGRAD)
@pytest.mark.limit("A custom backward that uses autograd")
def test_a_backward_that_uses_autograd_itself_runs_uncompiled(debug, case):
    with uncompiled():
        check(lambda compile: derivatives(compile(lambda x: USE_AUTOGRAD[case](x * 2) + x.sin()), point(3, 2)), debug)


@pytest.mark.parametrize("case", ["saved_output", "recursive"])
def test_a_third_derivative_through_a_custom_function(debug, case):
    function = {**CASES, **USE_AUTOGRAD}[case]
    with uncompiled() if case in USE_AUTOGRAD else contextlib.nullcontext():
        check(lambda compile: derivatives(compile(lambda x: function(x)), point(3), 3), debug)


def test_a_custom_function_through_inductor(inductor):
    check(lambda compile: derivatives(compile(lambda x: Exp.apply(x)), point(3)), inductor)


@pytest.mark.parametrize("case", ["several_outputs", "nested"])
def test_a_custom_function_with_dynamic_shapes(debug, case):
    def program(compile):
        function = {**CASES, **USE_AUTOGRAD}[case]
        fn = compile(lambda x: function(x), dynamic=True)
        return [derivatives(fn, point(*shape)) for shape in [(3, 2), (5, 4)]]

    with uncompiled() if case in USE_AUTOGRAD else contextlib.nullcontext():
        check(program, debug)
    assert lazybwd.stats()["regions"] == 1 + (case in CASES)


def test_an_uncompiled_derivative_through_a_custom_function(debug):
    def program(compile):
        x, rows = leaf(4), torch.randn(2, 3, 4)
        y = compile(lambda x: Cube.apply(Exp.apply(x / 4)))(x)
        (first,) = torch.vmap(torch.vmap(lambda row: torch.autograd.grad(y, x, row, create_graph=True)))(rows)
        return first, torch.autograd.grad(first.sum(), x)

    with pytest.warns(lazybwd.FallbackWarning, match="cannot trace"):
        check(program, debug, 1e-4)


def test_a_backward_follows_the_closure_and_the_object_that_it_reads(debug):
    def program(compile):
        class Scaled(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, settings):
                ctx.x, ctx.settings = x, settings
                return x.sin()

            @staticmethod
            def backward(ctx, tangent):
                return tangent * (ctx.x * weight).cos() * ctx.settings.gain, None

        fn, found = compile(lambda x, settings: Scaled.apply(x, settings)), []
        for gain in (1, 2, 3):
            x, weight = leaf(3), leaf(3)
            (first,) = torch.autograd.grad(fn(x, types.SimpleNamespace(gain=gain)).sum(), x, create_graph=True)
            found += torch.autograd.grad(first.sum(), (x, weight))
        return found

    check(program, debug)


class Gated(Reverse):
    is_open = True

    @staticmethod
    def backward(ctx, tangent):
        return tangent * Gated.is_open


class CallsGated(Cube):
    @staticmethod
    def backward(ctx, tangent):
        return tangent * Gated.apply(ctx.saved_tensors[0]) ** 2


def test_a_backward_that_uses_autograd_sees_the_python_state_of_its_time(debug, monkeypatch):
    def program(compile):
        x = leaf(3)
        y = compile(lambda x: CallsGated.apply(x))(x)
        with monkeypatch.context() as patch:
            patch.setattr(Gated, "is_open", False)
            (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return torch.autograd.grad(first.sum(), x)

    with uncompiled("CallsGated"):
        check(program, debug)


class HoldsAModule(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, module):
        ctx.module = module
        return x.sin()

    @staticmethod
    def backward(ctx, tangent):
        return Cube.apply(ctx.module(tangent)), None


REFUSED = {
    "HoldsAModule.*Python object": lambda x, module: HoldsAModule.apply(x, module),
    "Cube is called inside cond": lambda x, _: torch.cond(x.sum() < 99, cubed, torch.sin, (x,)),
}


@pytest.mark.parametrize("cause", REFUSED, ids=["object_on_ctx", "inside_cond"])
@pytest.mark.limit("A custom Function with no second derivative")
def test_a_second_derivative_that_would_lose_a_term_is_refused_by_name(debug, cause):
    x, module = leaf(3), torch.nn.Linear(3, 3)
    y = debug(REFUSED[cause])(x, module)
    (expected,) = torch.autograd.grad(y.sum(), x, retain_graph=True)
    with pytest.warns(lazybwd.FallbackWarning, match=cause):
        (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    assert torch.equal(first, expected)
    with pytest.raises(RuntimeError, match=cause):
        torch.autograd.grad(first.sum(), x)


class InPlace(Exp):
    @staticmethod
    def forward(x):
        return x.exp_()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_dirty(output)
        ctx.save_for_backward(output)


def test_a_function_that_works_in_place_is_right_or_refused_by_name(debug):
    def program(compile):
        return derivatives(compile(lambda x: InPlace.apply(x * 2)), point(3))

    if torch.__version__ >= "2.14":
        return check(program, debug)
    # A Function is named by the class that defines its backward.
    with pytest.warns(lazybwd.FallbackWarning), pytest.raises(RuntimeError, match="mark_dirty of Exp"):
        program(debug)


def with_backward(formula):
    class NotLinear(Cube):
        @staticmethod
        def backward(ctx, tangent):
            return formula(tangent, ctx.saved_tensors[0])

    return NotLinear


@pytest.mark.parametrize(
    "formula",
    [lambda t, x: t.clamp(-0.1, 0.1), lambda t, x: t / t.norm(), lambda t, x: t + x, lambda t, x: torch.ones_like(x)],
    ids=["clips", "normalises", "decays", "ignores"],
)
@pytest.mark.limit("A custom backward that clips its tangent")
def test_a_backward_that_is_not_linear_is_never_called_in_parts(debug, formula):
    def program(compile):
        x, function = leaf(3), with_backward(formula)
        y = compile(lambda x: function.apply(x).sin() * x)(x)
        first, again = (torch.autograd.grad(y.sum(), x, create_graph=True)[0].sum() for _ in range(2))
        losses[:] = first + y.sum(), first + again
        return torch.autograd.grad(first, x, retain_graph=True)

    losses = []
    check(program, debug, 1e-4)
    for loss in losses:
        with pytest.raises(RuntimeError, match="NotLinear is not linear"):
            loss.backward(retain_graph=True)


def written_in_place(tangent, x):
    result, mask = torch.zeros_like(x), torch.zeros_like(tangent)
    mask[0] = 1
    result[1:] = tangent[1:]
    result += tangent * (mask + x.type_as(tangent).abs())
    return result.masked_fill(x > 0.3, 0).to(tangent.dtype) / tangent.size(0)


def test_a_linear_backward_that_writes_in_place_is_not_refused(debug):
    function = with_backward(written_in_place)
    check(lambda compile: derivatives(compile(lambda x: function.apply(x)), point(5)), debug)


class Once(Cube):
    @staticmethod
    @once_differentiable
    def backward(ctx, tangent):
        return 3 * tangent * ctx.saved_tensors[0] ** 2


def test_once_differentiable_raises_where_eager_does(debug):
    def program(compile):
        x, w = leaf(3), leaf(3)
        y = compile(lambda x, w: Once.apply(x).sin() + x.cos() + w.exp())(x, w)
        of_x, of_w = torch.autograd.grad(y.sum(), (x, w), create_graph=True)
        partial = torch.autograd.grad(of_x.sum(), x, retain_graph=True)
        of_w.sum().backward(retain_graph=True)
        with pytest.raises(RuntimeError, match="marked with @once_differentiable"):
            of_x.sum().backward()
        return of_x, of_w, partial

    with uncompiled("Once"):
        check(program, debug, 1e-4)


def test_a_region_with_a_custom_function_stays_right_when_create_graph_is_steady(debug):
    def program(compile):
        fn, x = compile(lambda x: Exp.apply(Cube.apply(x))), point(128, 128)
        return [derivatives(fn, x) for _ in range(SETTLING_STEPS + 1)]

    check(program, debug)
    assert not any(residual_forwards())


def test_dynamo_is_watched_only_while_it_compiles_a_region(debug):
    traces_functions = torch._dynamo.variables.higher_order_ops.AutogradFunctionApplyVariable
    before = dict(vars(traces_functions))
    derivatives(debug(lambda x: Cube.apply(x)), point(3))
    assert dict(vars(traces_functions)) == before
    assert not torch._dynamo.callback_handler.end_callbacks
