"""The heads that run as the user wrote them, and the reasons that `explain()` gives."""

import re

import pytest
import torch
import torch.nn.functional as F
from logits_support import whole
from support import SETTLING_STEPS, check, counts, grads, leaf, reasons
from support.language_models import CLASSES, WIDTH, LanguageModel, chunked, flat

import lazybwd


def masked_by_a_statement(logits, labels):
    logits[..., 0] = -30
    return flat(logits, labels)


def scaled_by_a_statement(logits, labels):
    view = logits.view(-1, CLASSES)
    logits.mul_(3)
    return F.cross_entropy(view, labels.flatten())


def scaled_through_data(logits, labels):
    logits.data.mul_(3)
    return flat(logits, labels)


OTHER_LOSSES = {
    "view at .* mixes": lambda z, y: F.cross_entropy(z.view(-1, CLASSES // 2), y.flatten().repeat(2).clamp_max(9)),
    "sin at .* needs its logits whole": lambda z, y: flat(z.sin(), y),
    "dropout at": lambda z, y: flat(F.dropout(z, 0.0), y),
    "mean at .* does not reduce the classes": lambda z, y: flat(z, y) + z.mean(0).square().sum(),
    "log_softmax at .* not over": lambda z, y: F.nll_loss(z.log_softmax(0).flatten(0, 1), y.flatten()),
    "other classes": lambda z, y: F.cross_entropy(z, torch.zeros(len(z), CLASSES, dtype=torch.long)),
    "add at .* repeats the logits": lambda z, y: flat(z, y) + (z[:1] + y[..., None]).square().mean(),
    "goes on into matmul at": lambda z, y: (z.logsumexp(-1)[..., None] @ torch.ones(1, 99)).sin().sum(),
    "setitem at": masked_by_a_statement,
    "mul_ at .* in place": scaled_by_a_statement,
    "mul_ at": scaled_through_data,
}


def training(make, **arguments):
    def program(compile):
        model = make()
        forward = compile(model, **arguments)
        loss = forward(*model.batch())[0]
        loss.backward()
        return loss, grads(model)

    return program


@pytest.mark.parametrize("reason", OTHER_LOSSES)
def test_another_form_runs_as_it_is_written(debug, small_heads, reason):
    check(training(lambda: LanguageModel(OTHER_LOSSES[reason], returned=False)), debug, 1e-4)
    assert counts("chunked_forwards") == [0]
    assert re.search(reason, reasons("not_chunked")) and f"{__file__}:" in reasons("not_chunked")


@pytest.mark.parametrize("shape", [(), (42, CLASSES)])
def test_a_bias_of_another_shape_is_broadcast(debug, small_heads, shape):
    def program(compile):
        inputs, labels = [leaf(42, WIDTH), leaf(CLASSES, WIDTH), torch.randn(shape)], torch.randint(CLASSES, (42,))
        return torch.autograd.grad(compile(lambda *inputs: flat(F.linear(*inputs), labels))(*inputs), inputs[:2])

    check(program, debug)
    assert "one number for each class" in reasons("not_chunked")


def test_a_hidden_state_that_changes_before_the_loss_is_not_read_late(debug, small_heads):
    class Overwriting(LanguageModel):
        def forward(self, ids, labels):
            hidden = self.embed(ids) * 2
            logits = F.linear(hidden, self.head.weight.detach())
            hidden[0].zero_()
            return flat(logits, labels) + hidden.mean(), None

    check(training(lambda: Overwriting(returned=False)), debug)
    assert "changed in place before the loss" in reasons("not_chunked")


def test_returned_logits_that_are_changed_in_place_are_not_taken_for_the_layers(debug, small_heads):
    class Masking(LanguageModel):
        def forward(self, ids, labels):
            logits = self.head(self.embed(ids))
            first = logits[0].mul_(2)
            return flat(logits, labels), first

    check(training(Masking), debug, 1e-4)
    assert "changes its logits in place" in reasons("not_chunked")


def test_a_running_loss_in_a_buffer_stays_right(debug, small_heads):
    class Logging(LanguageModel):
        def forward(self, ids, labels):
            loss, logits = super().forward(ids, labels)
            self.total += loss.detach()
            return loss, logits

    def program(compile):
        model = Logging()
        model.register_buffer("total", torch.zeros(()))
        return training(lambda: model)(compile), model.total

    check(program, debug, 1e-4)
    assert reasons("not_chunked") and counts("chunked_forwards") == [0]


def test_logits_that_are_read_at_every_step_become_plain_and_their_loss_stays_by_chunks(debug, small_heads):
    def program(compile):
        model, found = LanguageModel(), []
        forward = compile(model)
        for _ in range(5):
            loss, logits = forward(*model.batch())
            found += [loss, whole(logits)]
            loss.backward()
        assert type(logits) is torch.Tensor
        return found, grads(model)

    check(program, debug, 1e-4)
    assert counts("chunked_forwards", "deferred_forwards", "regions") == [5, 3, 1]


def test_a_loss_that_is_only_logged_gives_its_head_no_gradient(debug, small_heads):
    def program(compile):
        model, logged = LanguageModel(), []
        forward = compile(lambda *batch: (*model(*batch), model.embed.weight.sin()))
        for _ in range(SETTLING_STEPS):
            loss, _, other = forward(*model.batch())
            logged.append(loss.detach())
            other.sum().backward()
        assert model.head.weight.grad is None
        return logged, grads(model)

    check(program, debug, 1e-4)
    assert counts("deferred_computed") == [0]


@pytest.mark.parametrize("returned", [False, True])
def test_the_option_switches_it_off(debug, small_heads, returned):
    check(training(lambda: LanguageModel(returned=returned), options={"chunk_loss": False}), debug, 1e-4)
    assert counts("chunked_forwards", "regions") == [0, 1]


def test_returned_logits_need_deferred_outputs(debug, small_heads):
    check(training(LanguageModel, options={"defer_outputs": False}), debug, 1e-4)
    assert "defer_outputs is off" in reasons("not_chunked")


@pytest.mark.parametrize(
    ("width", "classes", "reason"),
    [(WIDTH, 1024, "too small"), (128, 16384, "would take more memory"), (WIDTH, 100, ""), (512, 1000, "")],
)
def test_a_small_head_stays_whole_and_a_narrow_one_is_not_mentioned(debug, width, classes, reason):
    check(training(lambda: LanguageModel(returned=False, width=width, classes=classes)), debug, 1e-4)
    assert counts("chunked_forwards") == [0]
    assert reason in reasons("not_chunked") and bool(reason) == bool(reasons("not_chunked"))


def test_the_report_names_a_head_that_goes_by_chunks(debug, small_heads):
    chunked(debug, LanguageModel())()[0].backward()
    assert "computed the loss of head.weight by chunks in 1 forward" in lazybwd.explain().details()
    assert not reasons("not_chunked")


@pytest.mark.parametrize("returned", [False, True])
def test_a_kernel_that_does_not_compile_is_a_fallback(debug, small_heads, monkeypatch, returned):
    monkeypatch.setattr("lazybwd.logits.chunked.kernel.Kernel.prepare", None)
    with pytest.warns(lazybwd.FallbackWarning, match="NoneType"):
        check(training(lambda: LanguageModel(returned=returned)), debug, 1e-4)
    assert counts("chunked_forwards", "fallbacks") == [0, 1]
    assert not lazybwd.explain().regions[0]["left_to_stock"]
