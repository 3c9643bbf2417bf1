"""Under accumulation, a head with fewer rows than features adds its weight's gradient straight into `.grad`."""

import pytest
import torch
from support import check, counts, eager, grads, memory, operators_run
from support.language_models import (
    BATCH,
    LOSSES,
    STEPS,
    LanguageModel,
    assert_errors_are_of_eagers_size,
    errors_when_added_in_place,
)
from support.runs import as_in_a_new_process, keeping_notes
from support.stand_ins.head_device import as_on_a_gpu

WIDTH = 64
SIZES = {"width": WIDTH, "classes": 200}
IN_PLACE, APART = "lazybwd::add_partial_matmul", "lazybwd::partial_matmul"

pytestmark = pytest.mark.usefixtures("small_heads", "at_any_size")


def accumulating(compile, model, length=14):
    forward = compile(model)
    for _ in range(STEPS + 2):
        forward(*model.batch(length=length))[0].backward()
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


@pytest.mark.parametrize("loss", ["sum over a count", "sliced logits", "time first", "capped", "a mean for each text"])
def test_it_has_eagers_gradients(debug, loss):
    check(lambda compile: accumulated_gradients(compile, LanguageModel(LOSSES[loss], **SIZES)), debug, 1e-4)


@pytest.mark.parametrize("tied", [False, True])
def test_it_has_them_through_inductor(inductor, tied):
    check(lambda compile: accumulated_gradients(compile, LanguageModel(tied=tied, **SIZES)), inductor, 1e-4)


@pytest.mark.parametrize("labels", [0, 1, 2])
@pytest.mark.parametrize("has_grad", [False, True])
def test_hardly_any_row_may_be_labelled(debug, labels, has_grad):
    def program(compile):
        model = LanguageModel(**SIZES)
        model.loss = lambda z, y: torch.nn.functional.cross_entropy(z.flatten(0, 1), y.flatten(), reduction="sum")
        forward, (ids, targets) = accumulating(compile, model), model.batch(0)
        targets[-1, len(targets[-1]) - labels :] = 7
        model.zero_grad(set_to_none=not has_grad)
        forward(ids, targets)[0].backward()
        return grads(model)

    check(program, debug, 1e-4)


def test_a_later_batch_may_have_more_rows_than_features(debug):
    def program(compile):
        model = LanguageModel(**SIZES)
        forward = accumulating(lambda model: compile(model, dynamic=True), model)
        operators = operators_run(lambda: forward(*model.batch(length=3 * WIDTH))[0].backward())
        assert compile is eager or IN_PLACE in operators
        return grads(model)

    check(program, debug, 1e-4)


@pytest.mark.parametrize("how", ["retained", "create_graph", "offloaded", "only the body", "changed"])
def test_any_later_backward_gives_eagers_gradients(debug, how):
    def program(compile):
        model = LanguageModel(**SIZES)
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
    model = LanguageModel(**SIZES)
    loss = accumulating(debug, model)(*model.batch())[0]
    model.head.weight.data.add_(1)
    with pytest.raises(RuntimeError, match="its weight has been changed"):
        loss.backward()


def test_a_nan_in_an_ignored_row_spoils_its_weights_gradient(debug):
    def program(compile):
        model = LanguageModel(**SIZES)
        forward, (ids, labels) = accumulating(compile, model), model.batch()
        model.embed.weight.data[0], labels[ids == 0] = torch.nan, -100
        ids[1, 1], labels[1, 1] = 0, -100
        forward(ids, labels)[0].backward()
        return [each.nan_to_num(7) for each in grads(model)]

    check(program, debug, 1e-4)


@pytest.mark.parametrize("autocast", [False, True])
def test_its_errors_in_bfloat16_are_of_eagers_size(debug, autocast):
    assert_errors_are_of_eagers_size(errors_when_added_in_place(debug, LanguageModel(**SIZES), autocast))


def test_on_a_gpu_it_adds_the_last_classes_of_an_odd_vocabulary_apart(debug):
    with as_on_a_gpu() as log:
        errors = errors_when_added_in_place(debug, LanguageModel(width=WIDTH, classes=203), autocast=True)
    assert_errors_are_of_eagers_size(errors)
    assert [len(total) for _, _, total in log[-2:]] == [3, 200]


def test_no_second_gradient_of_the_weight_exists(unpadded):
    model = LanguageModel(tied=True, width=256, classes=4096)
    forward, batch = accumulating(unpadded, model, 43), model.batch(length=43)
    assert memory(lambda: forward(*batch)[0].backward()).peak < model.head.weight.nbytes * 0.9


@pytest.mark.parametrize(("length", "clears"), [(14, True), (WIDTH // BATCH + 1, False)], ids=["no .grad", "many rows"])
def test_otherwise_the_weights_gradient_is_taken_in_the_forward(debug, length, clears):
    model = LanguageModel(**SIZES)
    forward = debug(model)
    for _ in range(STEPS + 2):
        if clears:
            model.zero_grad()
        operators = operators_run(lambda: forward(*model.batch(length=length))[0].backward())
    assert "lazybwd::head" in operators and not {IN_PLACE, APART} & set(operators)


def test_a_warm_start_takes_the_same_way(debug):
    with keeping_notes():
        for _ in range(2):
            as_in_a_new_process()
            model = LanguageModel(**SIZES)
            forward = accumulating(debug, model)
    assert counts("chunked_forwards") == [STEPS + 2]
    assert IN_PLACE in operators_run(lambda: forward(*model.batch())[0].backward())
