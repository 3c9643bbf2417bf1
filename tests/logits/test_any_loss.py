"""Any loss goes by chunks, wherever it is written."""

import pytest
import torch
import torch.nn.functional as F
from support import check, counts, eager, grads, memory, reasons
from support.language_models import BATCH, CLASSES, WIDTH, flat
from support.logit_losses import LOSSES, PLACES, Logits, answers, entropy, picked, step_in
from support.profiling import products
from torch import nn
from torch._dynamo.utils import counters

pytestmark = pytest.mark.usefixtures("small_heads")


def assert_never_whole():
    assert counts("chunked_forwards") > [0] and counts("deferred_computed") == [0], reasons("not_deferred")
    assert not reasons("not_chunked")


def training(loss, place="outside", lengths=(14,) * 4, make=Logits, classes=CLASSES, **arguments):
    """From the third step on, a head expects the reductions of the earlier ones."""

    def program(compile):
        model, found = make(classes=classes), []
        step = step_in(place, compile, model, Logits(classes=classes), loss, **arguments)
        for length in lengths:
            model.zero_grad()
            (3 * (value := step(model.batch(length)))).backward()
            found.append((value, grads(model)))
        return found

    return program


@pytest.mark.parametrize("place", PLACES[:2])
@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_gives_eagers_value_and_gradients(debug, loss, place):
    check(training(LOSSES[loss], place), debug, 1e-4)
    assert_never_whole()


@pytest.mark.parametrize("place", PLACES[1:])
@pytest.mark.parametrize("loss", ["shifted", "preferred", "label smoother", "jensen-shannon"])
def test_a_loss_in_any_region_takes_dynamic_sizes(debug, loss, place):
    check(training(LOSSES[loss], place, (14, 11, 17), classes=100, dynamic=True), debug, 1e-4)
    assert_never_whole()


@pytest.mark.parametrize("loss", ["hardest rival", "jensen-shannon", "normalised by hand"])
def test_the_kernels_go_through_inductor_once_for_any_length(inductor, loss):
    def program(compile):
        model = Logits()
        step = step_in("outside", lambda module: compile(module, dynamic=True), model, Logits(), LOSSES[loss])
        for length in (14, 14, 14, 31, 11):
            compiled.append(dict(counters["inductor"]))
            step(model.batch(length)).backward()
        return grads(model)

    compiled = []
    check(program, inductor, 1e-4)
    assert_never_whole()
    assert compiled[-2] == dict(counters["inductor"])


def of_the_answers(z, t, y):
    divergence = F.kl_div(z.log_softmax(-1), t.softmax(-1), reduction="none")
    return F.cross_entropy(z[answers(y)], y[answers(y)]) + divergence[y > 20].sum()


def test_a_mask_may_pick_the_rows(debug):
    check(training(of_the_answers), debug, 1e-4)
    assert_never_whole()


class WithLora(Logits):
    def __init__(self, classes):
        super().__init__(classes=classes)
        self.head.requires_grad_(False)
        self.down, self.up = nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, classes, bias=False)

    def forward(self, ids):
        hidden = self.body(self.embed(ids)).tanh()
        return self.head(hidden) + self.up(self.down(hidden)) * 2


class WithATemperature(Logits):
    def __init__(self, classes):
        super().__init__(classes=classes)
        self.heat, self.shift = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.randn(classes))

    def forward(self, ids):
        return super().forward(ids) / self.heat + self.shift


@pytest.mark.parametrize("place", PLACES[:2])
@pytest.mark.parametrize("loss", ["plain", "preferred", "z-loss"])
@pytest.mark.parametrize("make", [WithLora, WithATemperature])
def test_an_adapter_or_a_temperature_on_the_head_gets_its_gradient(debug, make, loss, place):
    check(training(LOSSES[loss], place, make=make), debug, 1e-4)
    assert_never_whole()


def test_two_models_may_learn_from_each_other(debug):
    def program(compile):
        models, ids = (Logits(), Logits()), Logits().batch()
        first, second = (compile(model)(ids).log_softmax(-1) for model in models)
        by_row = F.kl_div(first, second, reduction="none", log_target=True).sum(-1)
        (by_row.square().mean() + F.kl_div(second, first, reduction="sum", log_target=True)).backward()
        return list(map(grads, models))

    check(program, debug, 1e-4)
    assert_never_whole()


def test_a_teacher_that_is_not_compiled_is_an_operand(debug):
    def program(compile):
        model, ids = Logits(), Logits().batch()
        target = Logits()(ids).detach()
        losses = (
            LOSSES["kl_div"](compile(model)(ids), target, ids),
            LOSSES["forward kl"](compile(model)(ids), target, ids),
        )
        target.zero_()
        sum(losses).backward()
        return losses, grads(model)

    check(program, debug, 1e-4)
    assert_never_whole()


ROWS, WIDE = BATCH * 128, 1024


@pytest.mark.parametrize(
    ("loss", "place", "matmuls"),
    [
        ("plain", "outside", 3),
        ("plain", "behind a break", 3),
        ("masked labels", "outside", 3 / 4),
        ("the last position", "outside", 3 / 128),
        ("halves", "outside", 3),
        ("accuracy", "outside", 3),
        ("z-loss", "outside", 4),
        ("entropy", "inside", 4),
        ("label smoother", "outside", (127 + 3 * 32) / 128),
        ("preferred", "outside", (2 * 127 + 3 * 32) / 128),
        ("preferred", "inside", 5 * 32 / 128),
        ("kl_div", "outside", 4),
        ("kl_div", "inside", 4),
    ],
)
@pytest.mark.limit("A fourth matmul")
def test_a_steady_step_multiplies_only_the_rows_that_it_needs_and_holds_few(debug, loss, place, matmuls):
    model, teacher = Logits(classes=WIDE), Logits(classes=WIDE)
    step, ids = step_in(place, debug, model, teacher, LOSSES[loss]), model.batch(128)
    for _ in range(3):
        step(ids).backward()
    in_the_bodies = 4 * ROWS * WIDTH * WIDTH
    assert 0 <= products(lambda: step(ids).backward()) - matmuls * ROWS * WIDTH * WIDE <= in_the_bodies
    assert memory(lambda: step(ids).backward()).peak < 4 * ROWS * WIDE * 0.75


def test_a_metric_beside_the_models_own_loss_takes_its_chunks(debug):
    model, ids = Logits(classes=WIDE), Logits(classes=WIDE).batch(128)
    forward = debug(lambda ids: (flat(z := model(ids), ids.masked_fill(~answers(ids), -100)), z))

    def step(forward):
        loss, logits = forward(ids)
        with torch.no_grad():
            metrics = logits[:, :-1].argmax(-1), entropy(logits / 2)
        loss.backward()
        return metrics

    for _ in range(3):
        step(forward)
    # The labelled quarter is multiplied three times, and each metric multiplies the other rows.
    assert products(lambda: step(forward)) <= (3 / 4 + 2 * 3 / 4) * ROWS * WIDTH * WIDE + 3 * ROWS * WIDTH * WIDTH
    torch.testing.assert_close(step(forward), step(lambda ids: (flat(z := model(ids), ids), z)))
    assert_never_whole()


def test_a_loss_that_is_kept_holds_nothing_after_its_backward_and_needs_no_collector(debug):
    model, teacher = Logits(classes=WIDE), Logits(classes=WIDE)
    for loss in ("z-loss", "kl_div", "normalised by hand"):
        forward, ids = step_in("outside", debug, model, teacher, LOSSES[loss]), model.batch(128)

        def step():
            (value := forward(ids)).backward()  # noqa: B023
            model.zero_grad()
            return value

        step()
        assert memory(step).held < 100
        assert memory(lambda: forward(ids) is None).held == 0  # noqa: B023


def test_a_few_rows_that_are_kept_hold_no_weight(debug):
    model, ids = Logits(classes=WIDE), Logits(classes=WIDE).batch(128)
    forward = debug(model)
    for keep in (lambda z: z[:, -1].detach().clone(), lambda z: z.detach()[ids == ids[0, 0]].softmax(-1)):
        kept = keep(forward(ids))
        torch.testing.assert_close(kept, keep(model(ids)))
        assert memory(lambda: keep(forward(ids))).held == kept.nbytes  # noqa: B023
    assert counts("deferred_computed") == [0]


def test_a_number_may_change_at_every_step_and_a_constant_may_change_often(debug, monkeypatch):
    monkeypatch.setattr("lazybwd.logits.reducing.heads._MOST_KERNELS", 2)
    model, ids = Logits(), Logits().batch()
    forward = debug(model)
    for heat in (0.5, 0.7, 2, torch.tensor(3.0)):
        torch.testing.assert_close(*(entropy(each(ids) / heat) for each in (forward, model)))
    with pytest.warns(match="run uncompiled, after 2 different losses"):
        for exponent in (2, 3):
            torch.testing.assert_close(*(picked(each(ids) ** exponent, ids) for each in (forward, model)))


@pytest.mark.parametrize("loss", ["plain", "label smoother", "z-loss", "kl_div"])
@pytest.mark.parametrize(
    ("dtype", "autocast", "scale"),
    [(torch.bfloat16, False, 1), (torch.bfloat16, True, 1), (torch.float16, True, 2**12), (torch.float64, False, 1)],
)
def test_the_error_in_half_precision_is_of_the_size_of_eagers_own(debug, loss, dtype, autocast, scale):
    models, ids = (Logits(16, 600), Logits(16, 600)), Logits(16, 600).batch(40)

    def results(compile, dtype, autocast):
        model, teacher = (each.to(torch.float32 if autocast else dtype) for each in models)
        model.zero_grad()
        with torch.autocast("cpu", dtype, enabled=autocast):
            value = step_in("outside", compile, model, teacher, LOSSES[loss])(ids)
        (value * scale).backward()
        return value.dtype, [each.double() for each in grads(model)]

    (our_type, ours), (its_type, eagers) = (results(compile, dtype, autocast) for compile in (debug, eager))
    assert our_type == its_type
    for got, its, exact in zip(ours, eagers, results(eager, torch.float64, False)[1]):
        assert (got - exact).norm() <= 2 * (its - exact).norm() + 1e-12 * exact.norm()
    assert_never_whole()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cast_to_fewer_digits_rounds_in_the_kernel_too(inductor, dtype):
    model, ids = Logits(), Logits().batch()
    with torch.no_grad():
        ours, eagers = (((z := each(ids)) - z.to(dtype).float()).abs().mean() for each in (inductor(model), model))
    assert ours.item() == pytest.approx(eagers.item(), rel=0.01) and counts("deferred_computed") == [0]
