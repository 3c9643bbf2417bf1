"""Which outputs are lazy logits, and why others are not."""

import pytest
import torch
import torch.nn.functional as F
from logits_support import CLASSES, LABELS, ROWS, WIDTH, Encoder, always_lazy, batch, is_lazy, loss_and_logits, whole
from support import assert_same, check, counts, eager, grads, reasons
from torch import nn

import lazybwd


def without_a_loss(logits):
    return lambda model, hidden, x: (hidden.sin(), logits(model, hidden))


def with_a_loss(logits, loss):
    def outputs(model, hidden, x):
        result = model.head(hidden)
        return loss(result, hidden), logits(result)

    return outputs


def under_no_grad(model, hidden):
    with torch.no_grad():
        return model.head(hidden)


def in_bfloat16(model, hidden, x):
    with torch.autocast("cpu", torch.bfloat16):
        loss, logits = loss_and_logits(model, hidden, x)
    return loss, logits.float()


def log_probabilities(model, hidden, x):
    scores = model.head(hidden).log_softmax(1)
    return F.nll_loss(scores, LABELS), scores


def flattened(model, hidden, x):
    logits = model.head(hidden.view(4, -1, WIDTH)).view(-1, CLASSES)
    return F.cross_entropy(logits, LABELS), logits


def two_heads(model, hidden, x):
    first, second = model.head(hidden), model.other(x)
    return F.cross_entropy(first, LABELS) + 2 * F.cross_entropy(second, LABELS), first, second


def mean(logits, hidden):
    return F.cross_entropy(logits, LABELS)


def weighted(logits, hidden):
    return (F.cross_entropy(logits, LABELS, reduction="none") * hidden[:, 0].detach()).mean()


LAZY = {
    "a matmul": without_a_loss(lambda model, hidden: hidden @ model.head.weight.T + model.head.bias),
    "a computed weight": without_a_loss(lambda model, hidden: F.linear(hidden, F.normalize(model.head.weight))),
    "transposed": without_a_loss(lambda model, hidden: model.head(hidden.view(4, -1, WIDTH)).transpose(1, 2)),
    "of rows that were changed": without_a_loss(lambda model, hidden: model.head((hidden + 1).relu_())),
    "sliced": without_a_loss(lambda model, hidden: model.head(hidden)[1:]),
    "scaled in place": without_a_loss(lambda model, hidden: model.head(hidden).div_(3)),
    "a trained temperature": without_a_loss(lambda model, hidden: model.body.bias[0].exp() * model.head(hidden)),
    "capped": without_a_loss(lambda model, hidden: (model.head(hidden) / 2).tanh() * 2),
    "under no_grad": without_a_loss(under_no_grad),
    "detached": with_a_loss(torch.Tensor.detach, mean),
    "viewed beside the loss": with_a_loss(lambda logits: logits.view(4, -1, CLASSES), mean),
    "a weighted sum": with_a_loss(lambda logits: logits, weighted),
    "a loss for each row": with_a_loss(lambda z: z, lambda z, _: F.cross_entropy(z, LABELS, reduction="none").square()),
    "flattened": flattened,
    "log-probabilities": log_probabilities,
    "two heads": two_heads,
    "in bfloat16": in_bfloat16,
    "beside an accuracy": lambda model, hidden, x: (
        (both := loss_and_logits(model, hidden, x))[0] * both[1].argmax(1).float().mean() / CLASSES,
        both[1],
    ),
    "twice": lambda model, hidden, x: (hidden, (logits := model.head(hidden)).double(), logits),
}


@pytest.mark.parametrize("form", LAZY)
def test_these_are_lazy_and_then_plain_with_eagers_layout_values_and_gradients(debug, form):
    def program(compile):
        model, found = Encoder(LAZY[form], other=nn.Linear(WIDTH, CLASSES)), []
        forward = compile(model)
        for step in range(5):
            model.zero_grad()
            first, *_, logits = forward(batch())
            assert compile is eager or is_lazy(logits) == (step < 3)
            if logits.requires_grad and step % 2:
                logits.register_hook(lambda gradient: gradient * 2)
            (first.mean() + logits.square().mean()).backward()
            found.append((first, whole(logits), logits.stride(), logits.requires_grad, grads(model)))
        return found

    check(program, debug, 2e-2 if form == "in bfloat16" else 1e-5)


def changed_afterwards(model, hidden):
    rows = hidden.detach() + 1
    with torch.no_grad():
        logits = model.head(rows)
    rows.mul_(2)
    return rows, logits


def updating_its_weight(update):
    def outputs(model, hidden, x):
        with torch.no_grad():
            logits = model.head(hidden)
            update(model.head.weight)
        return hidden, logits

    return outputs


def replace_data(weight):
    weight.data = weight * 2


def into_a_buffer(logits, hidden, total=torch.zeros(())):  # noqa: B008
    loss = mean(logits, hidden)
    total.add_(loss.detach())
    return loss


PLAIN = {
    "": without_a_loss(lambda model, hidden: model.head(hidden).tanh()),
    "argmax at": lambda model, hidden, x: (*(both := loss_and_logits(model, hidden, x)), both[1].argmax()),
    "may be changed in place": lambda model, hidden, x: (hidden, *changed_afterwards(model, hidden)),
    "linear may be changed": updating_its_weight(lambda weight: weight.data.mul_(2)),
    "its linear may be": updating_its_weight(replace_data),
    "its add_ may be changed": with_a_loss(lambda z: z, into_a_buffer),
    "goes on into dropout": with_a_loss(lambda z: z, lambda z, h: F.dropout(mean(z, h), 0.5)),
    "too small": without_a_loss(lambda model, hidden: model.head(hidden[:64])),
}


@pytest.mark.parametrize("reason", PLAIN)
@pytest.mark.limit("Returned logits that cannot be lazy")
def test_the_report_says_why_these_are_plain(debug, reason):
    def program(compile):
        model = Encoder(PLAIN[reason])
        outputs = compile(model)(batch())
        assert {type(each) for each in outputs} == {torch.Tensor}
        outputs[0].sum().backward()
        return outputs, grads(model)

    check(program, debug)
    assert reason in reasons("not_deferred") if reason else not reasons("not_deferred")


def test_no_other_costly_output_is_ever_lazy(debug):
    def outputs(model, hidden, x):
        return hidden, model.head(hidden).argmax(1), model.mlp(hidden.repeat(8, 16))

    forward = debug(Encoder(outputs, mlp=nn.Linear(16 * WIDTH, 64 * WIDTH)))
    for _ in range(10):
        found = forward(batch())
        found[0].sum().backward()
        assert {type(each) for each in found} == {torch.Tensor}


def test_an_option_switches_it_off():
    logits = lazybwd.compile(Encoder(loss_and_logits), backend="lazybwd_eager", defer_outputs=False)(batch())[1]
    assert type(logits) is torch.Tensor and reasons("not_chunked") == "defer_outputs is off"


def test_where_pytorch_is_laid_out_differently_they_are_plain_as_a_fallback(debug, monkeypatch):
    monkeypatch.setattr("lazybwd._torch.eager.lazy_tensor.prepare", lambda: 1 / 0)
    with pytest.warns(lazybwd.FallbackWarning, match="computed whole.*ZeroDivisionError"):
        assert type(debug(Encoder())(batch())[1]) is torch.Tensor
    assert counts("fallbacks") == [1]


def test_one_body_serves_every_size_and_scale(debug):
    def program(compile):
        model, found = Encoder(), []

        def region(x, labels, heat):
            logits = model.head(model.body(x)) / heat
            return F.cross_entropy(logits[:, :-1].reshape(-1, logits.size(-1)), labels.flatten()) / len(x), logits

        forward = compile(region, dynamic=True)
        for length in (70, 100, 5, 90):
            loss, logits = forward(torch.randn(4, length, WIDTH), torch.randint(CLASSES, (4, length - 1)), 1.5)
            assert compile is eager or is_lazy(logits) == (length > 5)
            logits.retain_grad() if length != 100 else None
            loss.backward()
            found.append((loss, logits + 0, logits.grad if length != 100 else None, grads(model)))
        return found

    check(program, debug)
    assert counts("regions", "chunked_forwards") == [1, 4]


def test_a_head_behind_a_graph_break_needs_no_compile(debug):
    def outputs(model, hidden, x):
        torch._dynamo.graph_break()
        return hidden, model.head(hidden)

    def program(compile):
        model = Encoder(outputs)
        always_lazy(compile, model, fullgraph=False)(batch())[1].mean().backward()
        return grads(model)

    check(program, debug)
    assert counts("regions", "plans", "chunked_forwards") == [2, 1, 1]


@pytest.mark.parametrize("dynamic", [False, True])
def test_passing_them_on_or_casting_them_behind_a_graph_break_is_no_read(debug, dynamic):
    def program(compile):
        model = Encoder()

        def forward(x):
            outputs = model(x)
            torch._dynamo.graph_break()
            return [each.double() for each in outputs if each.dtype is torch.float32]

        hidden, logits = always_lazy(compile, forward, fullgraph=False, dynamic=dynamic)(batch())
        assert compile is eager or counts("deferred_computed") == [0]
        (hidden.sum() + logits.square().mean()).backward()
        return logits + 0, grads(model)

    check(program, debug, 1e-4)


@pytest.mark.parametrize("read", [lambda t: t.double(), lambda t: t.t() @ t[:, :4]], ids=["kernel", "library call"])
def test_a_function_that_stock_compiles_gets_their_values(debug, read):
    model, x = Encoder(), batch(ROWS)
    found = torch.compile(lambda t: read(t), backend="inductor")(always_lazy(debug, model)(x)[1].detach())
    assert_same(found, read(model(x)[1]), 1e-4)
