"""A tiny region's step is mostly Python, so the calls are counted. Unlike a time, the count has no noise.

The shortcuts that keep the count low must not show in any other way.
"""

import cProfile
from collections import Counter
from pathlib import Path

import pytest
import torch
from support import SETTLING_STEPS, check
from torch import nn
from torch._dynamo import convert_frame

import lazybwd
from lazybwd._torch.eager import hooks

TINY_REGION_CALLS = 38
"""Run the `tiny_region` benchmark before raising this."""
WIDE_MLP_CALLS, ACCUMULATING_CALLS = 44, 143
"""A region of this size looks for hooks and for `.grad`s at every step."""
LANGUAGE_MODEL_CALLS, LAZY_LOGITS_CALLS = 80, 330
"""Ten more cost a Llama of this size about 1% of its step."""


def is_ours(code):
    return Path(lazybwd.__file__).parent in Path(getattr(code, "co_filename", "")).parents


def assert_few_calls(step, allowed):
    for _ in range(SETTLING_STEPS):
        step()
    steps = 64  # A review of the plan comes now and then, and must not count in full.
    with cProfile.Profile() as profile:
        for _ in range(steps):
            step()
    ours = [each for each in profile.getstats() if is_ours(each.code)]
    calls = Counter({each.code: each.callcount for each in ours})
    assert 0 < calls.total() // steps <= allowed, calls.most_common(12)


@pytest.mark.parametrize(
    ("width", "accumulates", "allowed"),
    [(16, False, TINY_REGION_CALLS), (512, False, WIDE_MLP_CALLS), (512, True, ACCUMULATING_CALLS)],
)
def test_a_steady_step_makes_few_calls_of_ours(width, accumulates, allowed):
    model, x = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)), torch.randn(16, width)
    compiled = torch.compile(model, backend="lazybwd_eager")

    def step():
        if not accumulates:
            model.zero_grad()
        compiled(x).square().mean().backward()

    assert_few_calls(step, allowed)
    assert bool(lazybwd.stats()["bytes_added_in_place"]) == accumulates


@pytest.mark.parametrize(
    ("classes", "length", "allowed"), [(128, 16, LANGUAGE_MODEL_CALLS), (4096, 64, LAZY_LOGITS_CALLS)]
)
def test_a_step_that_leaves_the_logits_and_the_cache_alone_makes_few_calls_of_ours(classes, length, allowed):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=classes, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
    )
    model, tokens = transformers.LlamaForCausalLM(config), torch.randint(classes, (2, length))
    model(input_ids=tokens)  # transformers installs hooks in the first call, under a lock that breaks the graph.
    compiled = torch.compile(model, backend="lazybwd_eager", fullgraph=True)

    def step():
        model.zero_grad()
        compiled(input_ids=tokens, labels=tokens).loss.backward()

    assert_few_calls(step, allowed)
    assert bool(lazybwd.stats()["deferred_forwards"]) == (allowed == LAZY_LOGITS_CALLS)


def three_sums(x):
    """Each output feeds the next, and no backward reads one."""
    early = x.sin() + 1
    late = (early + 1).sin() + 1
    return early, late, (late + early).sin().sum()


@pytest.mark.parametrize("position", [0, 1])
@pytest.mark.parametrize("fate", ["dies", "changes"])
def test_a_feeding_output_that_is_gone_can_still_be_asked_for_by_its_edge(debug, position, fate):
    def program(compile):
        outputs = list(compile(three_sums)(torch.randn(4, requires_grad=True)))
        edge = torch.autograd.graph.get_gradient_edge(outputs[position])
        if fate == "dies":
            outputs[position] = None
        else:
            outputs[position].add_(1)
        return torch.autograd.grad(outputs[2], [edge])

    check(program, debug)


def test_a_hook_sees_the_whole_gradient_if_we_have_looked_the_hooks_up_before(debug):
    def program(compile):
        early, _, loss = compile(three_sums)(torch.randn(4, requires_grad=True))
        seen = []
        hooks.OutputHooks.of(early)
        early.register_hook(seen.append)
        loss.backward()
        return seen

    check(program, debug)


def test_dynamo_does_not_trace_a_backward_that_compiled_code_starts():
    x = torch.randn(4, requires_grad=True)
    early, _, loss = torch.compile(three_sums, backend="lazybwd_eager")(x)
    early.retain_grad()
    torch.compile(lambda: loss.backward(), backend="eager")()
    assert x.grad is not None
    assert not [code() for code in convert_frame.input_codes.seen if is_ours(code())]


def test_a_later_call_of_a_region_that_turns_grad_mode_on_has_a_history(debug):
    def region(x):
        with torch.enable_grad():
            return x.sin()

    def program(compile):
        x, compiled = torch.randn(4, requires_grad=True), compile(region)
        for _ in range(2):
            with torch.no_grad():
                output = compiled(x)
            output.sum().backward()
        return x.grad

    check(program, debug)
