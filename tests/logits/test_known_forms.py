"""The ways to write a head that go by chunks."""

import pytest
import torch
import torch.nn.functional as F
from support import check, counts, eager, grads, leaf
from support.language_models import CLASSES, LOSSES, WIDTH, LanguageModel, by_token, chunked, flat
from torch import nn

import lazybwd

pytestmark = pytest.mark.usefixtures("small_heads")


def two_steps(make, **arguments):
    """The second adds to the gradients of the first."""

    def program(compile):
        model, losses = make(), []
        forward = chunked(compile, model, **arguments)
        for length in (14, 9) if arguments else (14, 14):
            losses.append(forward(*model.batch(length=length))[0])
            (3 * losses[-1]).backward()
        return losses, grads(model)

    return program


@pytest.mark.parametrize("returned", [False, True])
@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_gives_eagers_value_and_gradients(debug, loss, returned):
    check(two_steps(lambda: LanguageModel(LOSSES[loss], returned=returned)), debug, 1e-4)


@pytest.mark.parametrize("loss", ["its own sizes", "sliced logits", "capped", "masked", "squared by token"])
@pytest.mark.parametrize("returned", [False, True])
def test_a_loss_takes_dynamic_sizes(debug, loss, returned):
    check(two_steps(lambda: LanguageModel(LOSSES[loss], returned=returned), dynamic=True), debug, 1e-4)


@pytest.mark.parametrize(("loss", "returned"), [("padded labels", True), ("squared and capped", False)])
def test_a_loss_goes_through_inductor(inductor, at_any_size, loss, returned):
    model = lambda: LanguageModel(LOSSES[loss], returned=returned, tied=returned)  # noqa: E731
    check(two_steps(model, dynamic=True), inductor, 1e-4)
    assert counts("bytes_added_in_place") > [0]


@pytest.mark.parametrize("loss", ["mean", "masked", "squared by token"])
@pytest.mark.parametrize("frozen", ["head", "head.weight", "head.bias", "embed body", "embed body head.weight"])
def test_a_part_may_be_frozen(debug, loss, frozen):
    def make():
        model = LanguageModel(LOSSES[loss], returned=False)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(not name.startswith(tuple(frozen.split())))
        return model

    check(two_steps(make), debug, 1e-4)


def scaled_in_place(hidden, weight, bias):
    logits = F.linear(hidden, weight)
    logits /= 0.5
    return logits


LAYERS = {
    "a transposed weight": lambda hidden, weight, bias: hidden @ weight.T,
    "matmul and a bias": lambda hidden, weight, bias: torch.matmul(hidden, weight.t().contiguous()) + bias,
    "two biases": lambda hidden, weight, bias: bias[None] + F.linear(hidden, weight, bias=bias.sin()),
    "a computed weight": lambda hidden, weight, bias: F.linear(hidden.flip(0), F.normalize(weight)),
    "a part of the weight": lambda hidden, weight, bias: F.linear(hidden[:, ::2], weight[:, 1::2]),
    "scaled in place": scaled_in_place,
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_may_be_written_in_any_way(debug, layer, dynamic):
    def program(compile):
        inputs, labels = [leaf(40, WIDTH), leaf(CLASSES, WIDTH), leaf(CLASSES)], torch.randint(CLASSES, (40,))
        loss = compile(lambda *inputs: flat(LAYERS[layer](*inputs), labels), dynamic=dynamic)(*inputs)
        return loss, torch.autograd.grad(loss, inputs, allow_unused=True)

    check(program, debug, 1e-4)
    assert counts("chunked_forwards") == [1]


def test_a_cap_that_changes_is_read_at_every_step(inductor):
    class Capped(nn.Module):
        def forward(self, logits, labels):
            return flat((logits / self.cap).tanh() * self.cap, labels)

    def program(compile):
        model = LanguageModel(Capped(), returned=False)
        model.loss.cap = 2.0
        forward = chunked(compile, model, dynamic=True)
        for model.loss.cap in (2.0, 0.3, 0.7):
            forward()[0].backward()
        return grads(model)

    check(program, inductor, 1e-4)
    assert counts("regions") == [1]


@pytest.mark.parametrize("frozen", [False, True])
def test_unreduced_losses_may_be_returned(debug, frozen):
    def program(compile):
        model = LanguageModel(by_token)
        model.head.requires_grad_(not frozen)
        losses = chunked(compile, model)()[0]
        losses.backward(torch.randn(losses.shape[::-1]).t())
        return losses, grads(model)

    check(program, debug, 1e-4)


@pytest.mark.parametrize("returned", [(), (0,), (0, 1)])
def test_a_region_may_have_two_heads(debug, returned):
    def program(compile):
        model, other = LanguageModel(), nn.Linear(WIDTH, CLASSES)

        @compile
        def forward(ids, labels):
            hidden = model.embed(ids)
            logits = model.head(hidden), other(hidden.tanh())
            losses = flat(logits[0], labels), flat(logits[1][:, :-1], labels[:, 1:])
            return losses[0] + 0.3 * losses[1], losses[1].detach(), *(logits[index] for index in returned)

        outputs = forward(*model.batch())
        outputs[0].backward()
        return [each + 0 for each in outputs], grads(model), grads(other)

    check(program, debug, 1e-4)
    assert len(lazybwd.explain().regions[0]["chunked_heads"]) == 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_loss_without_a_backward_goes_by_chunks(both, mode):
    model = LanguageModel(returned=False)
    batch = model.batch()
    with mode():
        torch.testing.assert_close(chunked(both, model)(*batch), chunked(eager, model)(*batch))


def test_a_layer_under_no_grad_gets_no_gradient(debug):
    def program(compile):
        model = LanguageModel()

        @compile
        def forward(ids, labels):
            hidden = model.embed(ids)
            with torch.no_grad():
                logits = model.head(hidden)
            return flat(logits, labels) * hidden.mean()

        forward(*model.batch()).backward()
        return grads(model)

    check(program, debug)
    assert counts("chunked_forwards") == [1]


def test_logits_that_are_converted_for_the_user_are_lazy_too(debug):
    """accelerate converts every output to float32."""

    class Converted(LanguageModel):
        def forward(self, ids, labels):
            with torch.autocast("cpu", torch.bfloat16):
                loss, logits = super().forward(ids, labels)
            return loss.float(), logits.float()

    check(two_steps(lambda: Converted(LOSSES["padded labels"])), debug, 1e-2)
    assert counts("deferred_forwards", "deferred_computed") == [2, 0]


def test_unreduced_losses_that_nothing_uses_are_no_fallback(debug):
    def program(compile):
        model = LanguageModel()

        @compile
        def forward(ids, labels):
            hidden = model.embed(ids)
            by_token_and_dropped = F.cross_entropy(model.head(hidden).mT, labels, reduction="none")  # noqa: F841
            return hidden.square().mean()

        forward(*model.batch()).backward()
        return grads(model)

    check(program, debug)
    assert counts("fallbacks") == [0]
