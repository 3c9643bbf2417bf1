"""Later forwards save only what the backward reads."""

import gc
import random
import weakref

import pytest
import torch
from support import (
    SETTLING_STEPS,
    Heads,
    backwards_served,
    check,
    counts,
    forwards_by_plan,
    grads,
    leaf,
    memory,
    settle,
)
from support.views import expanded, transposed
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import lazybwd
from lazybwd.compiler.plan import Plan
from lazybwd.core.activity import PASSES_KEPT
from lazybwd.core.records import all_records


def held(forward, head=0):
    settle(forward, head)
    return memory(forward).held


@pytest.mark.parametrize("dynamic", [False, True])
def test_beyond_one_detached_by_hand_an_unused_head_holds_only_copies_of_its_small_inputs(both, dynamic):
    model, x = Heads(), torch.randn(256, 32)

    def by_hand(x):
        main, side = model(x)
        return main, side.detach()

    fn, edited = both(model, dynamic=dynamic), both(by_hand, dynamic=dynamic)
    before = memory(lambda: fn(x)).held
    small_inputs = sum(parameter.nbytes for parameter in model.side.parameters())
    assert held(lambda: fn(x)) == held(lambda: edited(x)) + small_inputs < before / 2
    first, slim, _ = lazybwd.stats()["saved_bytes"]
    assert 0 < slim < first / 2


def test_a_slim_plan_of_dynamic_size_serves_other_sizes(both):
    def program(compile):
        model = Heads()
        fn = compile(model, dynamic=True)
        for rows in range(300, 300 - SETTLING_STEPS - 3, -1):
            fn(torch.randn(rows, 32))[0].square().mean().backward()
        fn(torch.randn(5, 32))[1].square().mean().backward()
        return grads(model)

    check(program, both, 1e-4)
    assert [lazybwd.stats()[name] for name in ("regions", "plans", "replays")] == [1, 2, 0]


def test_input_gradients_save_masks_and_not_activations(unpadded):
    model = nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(128, 128), nn.ReLU())))
    fn, x = unpadded(model), leaf(256, 128)
    before = memory(lambda: fn(x)).held
    for _ in range(SETTLING_STEPS):
        assert torch.allclose(*(torch.autograd.grad(f(x).sum(), x)[0] for f in (fn, model)), atol=1e-5)
    assert memory(lambda: fn(x)).held < 0.6 * before


def test_no_plan_is_compiled_for_a_small_gain_or_with_repartition_off(debug):
    model, small, large = Heads(), torch.randn(4, 32), torch.randn(256, 32)
    fn, fixed = debug(model, dynamic=False), debug(lambda x: model(x), options={"repartition": False})
    settle(lambda: fn(small))
    settle(lambda: fixed(large))
    assert lazybwd.stats()["plans"] == lazybwd.stats()["regions"] == 2


def test_a_later_plan_honours_the_memory_budget_of_the_first(debug):
    def saved(budget):
        torch.compiler.reset()
        model, x = Heads(), torch.randn(256, 32)
        fn = debug(lambda x: (model(x)[1], model.side(x.sin())))
        with torch._functorch.config.patch(activation_memory_budget=budget):
            fn(x)
        settle(lambda: fn(x))
        return lazybwd.stats()["saved_bytes"][1]

    assert saved(0.8) < saved(1.0)


def keep_matmuls():
    def policy(_, operator, *args, **kwargs):
        saved = operator is torch.ops.aten.addmm.default
        return CheckpointPolicy.MUST_SAVE if saved else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


@pytest.mark.parametrize(("keywords", "activations"), [({}, 0), ({"context_fn": keep_matmuls}, 3)], ids=["all", "some"])
def test_a_later_plan_honours_checkpointed_sections(debug, keywords, activations):
    def program(compile):
        model, other, x = Heads().side, Heads().side, leaf(256, 32)
        fn = compile(lambda x: (checkpoint(model, x, use_reentrant=False, **keywords), other(x)))
        settle(lambda: fn(x))
        return grads(model), grads(other), x.grad

    check(program, debug)
    # The unused head's frontier is one more activation, and its small weights.
    assert lazybwd.stats()["saved_bytes"][1] // (256 * 32 * 4) == activations + 1


def test_an_auxiliary_loss_every_16th_step_brings_the_first_plan_back_for_good(debug):
    model, x = Heads(), torch.randn(256, 32)
    fn = debug(model)
    for step in range(1, 161):
        main, side = fn(x)
        (main.sum() + (side.sum() if step % 16 == 0 else 0)).backward()
    assert forwards_by_plan()[1] < 32
    assert counts("plans", "replays") == [2, 0]


def test_each_backward_uses_the_plan_that_ran_its_forward(both):
    def program(compile):
        model, x = Heads(), torch.randn(256, 32)
        fn = compile(model)
        early = fn(x + 1)
        settle(lambda: fn(x))
        (early[1].mean() + fn(x + 2)[0].mean()).backward()
        return grads(model)

    check(program, both)
    assert [lazybwd.stats()[name] for name in ("plans", "replays")] == [2, 0]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_around_a_region_that_has_a_slim_plan(debug, reentrant):
    def program(compile):
        model, x = Heads(), leaf(256, 32)
        fn = compile(model)
        in_flight = checkpoint(fn, x, use_reentrant=reentrant)
        settle(lambda: fn(x))
        before[:] = forwards_by_plan()
        settle(lambda: checkpoint(fn, x, use_reentrant=reentrant))
        in_flight[1].mean().backward()
        return grads(model), x.grad

    before = []
    check(program, debug)
    first, slim = (after - earlier for after, earlier in zip(forwards_by_plan(), before))
    assert before[1] > 0
    # A reentrant checkpoint may run the slim plan. It gives the unused head zeros, which brings the first plan back.
    assert (first, slim) == ((SETTLING_STEPS, 1) if reentrant else (2 * SETTLING_STEPS + 1, 0))
    assert lazybwd.stats()["replays"] == 0


@pytest.mark.parametrize(("keep", "kept"), [("auto", [True, False]), (True, [True, True]), (False, [False, False])])
def test_when_inputs_are_kept(debug, keep, kept):
    fn, w, alive = debug(lambda x, w: (x + w).exp(), options={"keep_inputs": keep}), leaf(3), []
    for _ in range(2):
        x = torch.randn(3)
        y, reference = fn(x, w), weakref.ref(x)
        del x
        alive.append(reference() is not None)
        y.sum().backward()
        assert reference() is None
    assert alive == kept
    assert (backwards_served(), *counts("saved_bytes")) == (2, [y.nbytes])


def test_over_2000_mixed_steps_compiles_stop_and_nothing_accumulates(debug):
    model, rng = Heads(), random.Random(0)
    fn = debug(model, options={"max_variants": 32})

    def train(steps):
        for _ in range(steps):
            x = leaf(256, 32)
            y = fn(x)[rng.random() < 0.1]
            tangent = rng.choice([torch.randn, transposed, expanded])(*y.shape)
            y.backward(tangent, inputs=rng.choice([None, [x]]), retain_graph=rng.random() < 0.2)
        del x, y, tangent
        (record,) = all_records()  # The report's window on the latest passes moves on, and does not grow.
        assert len(record.activity.passes()) == PASSES_KEPT
        record.activity._passes.clear()
        gc.collect()
        return lazybwd.stats()["variants"], gc.get_objects()

    variants = train(1000)[0]
    gc.freeze()  # Hides all that exists, so that what dies late cannot make up for what accumulates.
    try:
        later_variants, survivors = train(1000)
    finally:
        gc.unfreeze()
    assert later_variants == variants > 0
    assert not any(type(each) is torch.Tensor for each in survivors)
    assert len(survivors) <= 100


def test_steps_leave_no_cycles_for_the_collector(debug):
    model = Heads()
    fn = debug(model)
    settle(lambda: fn(torch.randn(256, 32)))
    assert lazybwd.stats()["plans"] == 2
    gc.disable()
    try:
        x = torch.randn(256, 32)
        outputs = fn(x)
        references = [weakref.ref(each) for each in (x, *outputs)]
        del x, outputs
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


def test_a_dropped_model_is_collected_and_after_a_reset_so_are_its_plans(both):
    def plans():
        gc.collect()
        return sum(type(each) is Plan for each in gc.get_objects())

    before, model, earlier = plans(), Heads(), set(Heads.forward.__globals__)
    fn, weight = both(model), weakref.ref(model.main.weight)
    settle(lambda: fn(torch.randn(256, 32)))  # noqa: F821
    del model, fn
    assert plans() == before + 2
    assert weight() is None
    torch.compiler.reset()
    # Dynamo keeps what any backend returned in the globals of the compiled code, and after a cold compile it may
    # leave it there. That must be the only reference.
    namespace = Heads.forward.__globals__
    for name in [name for name in namespace if name.startswith("__compiled_fn") and name not in earlier]:
        namespace[name] = None
    assert plans() == before
