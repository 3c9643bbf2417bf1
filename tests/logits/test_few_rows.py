"""A head with fewer rows than features adds its weight's gradient straight into `.grad`.

It does if its logits are lazy, or if its weight has a `.grad` when it is compiled.
"""

import itertools

import pytest
import torch
from support import check, counts, eager, grads, memory, operators_run, reasons
from support.cases import on_both
from support.language_models import (
    BATCH,
    LOSSES,
    LanguageModel,
    assert_errors_are_of_eagers_size,
    errors_when_added_in_place,
)
from support.stand_ins.head_device import as_on_a_gpu

WIDTH = 64
IN_PLACE, APART = "lazybwd::add_partial_matmul", "lazybwd::partial_matmul"

pytestmark = pytest.mark.usefixtures("small_heads", "at_any_size")


def few_rows(loss="mean", *, returned=False, classes=200):
    """With so few rows, only a tied weight's copy always fits beside lazy logits."""
    return LanguageModel(LOSSES[loss], tied=returned, returned=returned, width=WIDTH, classes=classes)


def accumulating(compile, model, length=14):
    forward = compile(model)
    for each in (model, forward):
        each(*model.batch(length=length))[0].backward()
    return forward


def accumulated_gradients(compile, model):
    forward, found = accumulating(compile, model), []
    for labelled in (0.7, 1, 0.03, 0.5):
        found.append(grads(model))
        if labelled == 1:
            model.zero_grad()
        ids, labels = model.batch(labelled)
        labels[0, 0] = labels[0, -1] = 1
        operators = operators_run(lambda: (3 * forward(ids, labels)[0]).backward())  # noqa: B023
        assert compile is eager or (APART if labelled == 1 else IN_PLACE) in operators
    return found, grads(model)


@pytest.mark.parametrize(
    ("loss", "returned"),
    [
        ("sum over a count", True),
        ("sliced logits", True),
        ("time first", False),
        ("capped", False),
        ("a mean for each text", True),
    ],
)
def test_it_has_eagers_gradients(debug, loss, returned):
    check(lambda compile: accumulated_gradients(compile, few_rows(loss, returned=returned)), debug, 1e-4)


@on_both("returned", [False, True], inductor=[True])
def test_it_has_them_with_or_without_lazy_logits(both, returned):
    check(lambda compile: accumulated_gradients(compile, few_rows(returned=returned)), both, 1e-4)


def test_hardly_any_row_may_be_labelled(debug):
    def program(compile):
        model = few_rows()
        model.loss = lambda z, y: torch.nn.functional.cross_entropy(z.flatten(0, 1), y.flatten(), reduction="sum")
        forward, found = accumulating(compile, model), []
        for labels, has_grad in itertools.product((0, 1, 2), (False, True)):
            ids, targets = model.batch(0)
            targets[-1, len(targets[-1]) - labels :] = 7
            model.zero_grad(set_to_none=not has_grad)
            forward(ids, targets)[0].backward()
            found.append([each.clone() for each in grads(model)])
        return found

    check(program, debug, 1e-4)


def test_a_later_batch_may_have_more_rows_than_features(debug):
    def program(compile):
        model = few_rows()
        forward = accumulating(lambda model: compile(model, dynamic=True), model)
        operators = operators_run(lambda: forward(*model.batch(length=3 * WIDTH))[0].backward())
        assert compile is eager or IN_PLACE in operators
        return grads(model)

    check(program, debug, 1e-4)


@pytest.mark.parametrize("how", ["retained", "create_graph", "offloaded", "only the body", "changed"])
def test_any_later_backward_gives_eagers_gradients(debug, how):
    def program(compile):
        model = few_rows(returned=how in ("retained", "offloaded"))
        forward = accumulating(compile, model)
        with torch.autograd.graph.save_on_cpu() if how == "offloaded" else torch.enable_grad():
            loss = forward(*(batch := model.batch()))[0]
        if how == "changed" and compile is not eager:
            batch[1].data.fill_(1)
        if how == "retained":
            loss.backward(retain_graph=True)
        if how == "create_graph":
            loss = torch.autograd.grad(loss, model.head.weight, create_graph=True)[0].square().sum()
        loss.backward(inputs=[model.body.weight] if how == "only the body" else None)
        return grads(model)

    check(program, debug, 1e-4)


def test_a_silent_write_to_its_weight_is_refused(debug):
    model = few_rows()
    loss = accumulating(debug, model)(*model.batch())[0]
    model.head.weight.data.add_(1)
    with pytest.raises(RuntimeError, match="its weight has been changed"):
        loss.backward()


def test_a_nan_in_an_ignored_row_spoils_its_weights_gradient(debug):
    def program(compile):
        model = few_rows()
        forward, (ids, labels) = accumulating(compile, model), model.batch()
        model.embed.weight.data[0], labels[ids == 0] = torch.nan, -100
        ids[1, 1], labels[1, 1] = 0, -100
        forward(ids, labels)[0].backward()
        return [each.nan_to_num(7) for each in grads(model)]

    check(program, debug, 1e-4)


@pytest.mark.parametrize("autocast", [False, True])
def test_its_errors_in_bfloat16_are_of_eagers_size(debug, autocast):
    assert_errors_are_of_eagers_size(errors_when_added_in_place(debug, few_rows(), autocast))


def test_on_a_gpu_it_adds_the_last_classes_of_an_odd_vocabulary_apart(debug):
    with as_on_a_gpu() as log:
        errors = errors_when_added_in_place(debug, few_rows(classes=203), autocast=True)
    assert_errors_are_of_eagers_size(errors)
    assert [len(total) for _, _, total in log[-2:]] == [3, 200]


def test_no_second_gradient_of_the_weight_exists(unpadded):
    model = LanguageModel(tied=True, returned=False, width=256, classes=4096)
    forward, batch = accumulating(unpadded, model, 43), model.batch(length=43)
    assert memory(lambda: forward(*batch)[0].backward()).peak < model.head.weight.nbytes * 0.9


@pytest.mark.parametrize(("length", "clears"), [(14, True), (WIDTH // BATCH + 1, False)], ids=["no .grad", "many rows"])
def test_otherwise_the_weights_gradient_is_taken_in_the_forward(debug, length, clears):
    model = few_rows()
    forward = debug(model)
    model(*model.batch())[0].backward()
    for _ in range(2):
        if clears:
            model.zero_grad()
        operators = operators_run(lambda: forward(*model.batch(length=length))[0].backward())
    assert "lazybwd::head" in operators and not {IN_PLACE, APART} & set(operators)


def test_lazy_logits_take_this_way_without_a_grad(debug):
    model = few_rows(returned=True)
    forward = debug(model)
    for expected in (APART, IN_PLACE):
        assert expected in operators_run(lambda: forward(*model.batch())[0].backward())
    assert counts("deferred_forwards", "deferred_computed") == [2, 0]


def test_returned_logits_are_plain_if_the_weights_copy_does_not_fit(debug):
    def program(compile):
        model = LanguageModel(width=WIDTH, classes=200)
        compile(model)(*model.batch())[0].backward()
        return grads(model)

    check(program, debug, 1e-4)
    assert counts("chunked_forwards", "deferred_forwards") == [1, 0]
    assert "a copy of its weight would take more memory" in reasons("not_deferred")
