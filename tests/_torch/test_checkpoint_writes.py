"""A checkpointed function that writes to a variable outside it. Eager runs that write again in the backward."""

import contextlib
import math

import pytest
import torch
from support import assert_same, counts, grads, leaf, mlp
from support.ways_in import DEBUG
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

import lazybwd


class Holder:
    def __init__(self):
        self.scale, self.is_on, self.calls = None, False, 0


HOLDER, STACK, TABLE, SCALE = Holder(), [], {"scale": 1.0}, 1.0


def an_attribute(block, x):
    before, HOLDER.scale = HOLDER.scale, {"by": 3.0}
    try:
        return block(x) * HOLDER.scale["by"]
    finally:
        HOLDER.scale = before


def a_tensor(block, x):
    HOLDER.scale = x.cos()
    y = block(x) * HOLDER.scale
    HOLDER.scale = None
    return y


def a_new_attribute(block, x):
    HOLDER.extra = [3.0]
    y = block(x) * HOLDER.extra[0]
    del HOLDER.extra
    return y


def a_global(block, x):
    global SCALE
    before, SCALE = SCALE, x.cos()
    y = block(x) * SCALE
    SCALE = before
    return y


def a_stack(block, x):
    STACK.append(3.0)
    y = block(x) * STACK[-1]
    STACK.pop()
    return y


def an_item(block, x):
    before, TABLE["scale"] = TABLE["scale"], 3.0
    y = block(x) * TABLE["scale"]
    TABLE["scale"] = before
    return y


@contextlib.contextmanager
def scaled_by(scale):
    before, HOLDER.scale = HOLDER.scale, scale
    yield
    HOLDER.scale = before


def a_context_manager(block, x):
    with scaled_by([3.0]):
        return block(x) * HOLDER.scale[0]


def a_nested_checkpoint(block, x):
    with scaled_by([2.0]):
        return checkpoint(an_attribute, block, x, use_reentrant=False) * HOLDER.scale[0]


def with_a_cell():
    scale = None

    def a_cell(block, x):
        nonlocal scale
        scale = x.cos()
        y = block(x) * scale
        scale = None
        return y

    return a_cell


def stack_of(layer, use_reentrant=False):
    blocks = torch.nn.ModuleList([mlp(8, 1), mlp(8, 1)])

    def model(x):
        for block in blocks:
            x = checkpoint(layer, block, x, use_reentrant=use_reentrant)
        return x

    return model, blocks


def step(run, blocks, x):
    blocks.zero_grad()
    with set_checkpoint_early_stop(False):  # Eager would stop its recomputation before the variable is back.
        y = run(x)
    y.square().sum().backward()
    return y.detach(), grads(blocks)


def state():
    return dict(vars(HOLDER)), list(STACK), dict(TABLE), SCALE


@pytest.fixture(autouse=True)
def fresh_state():
    vars(HOLDER).clear()
    HOLDER.__init__()
    STACK.clear()


UNDONE = [an_attribute, a_tensor, a_new_attribute, a_global, a_stack, an_item, a_context_manager, a_nested_checkpoint]


@pytest.mark.parametrize("layer", [*UNDONE, with_a_cell()], ids=lambda layer: layer.__name__)
def test_a_write_that_is_undone_leaves_one_graph(debug, layer):
    (model, blocks), before = stack_of(layer), state()
    fn = debug(model, fullgraph=True)
    for _ in range(3):
        x = leaf(4, 8)
        assert_same(step(fn, blocks, x), step(model, blocks, x))
        assert state() == before
    assert counts("regions") == [1]


def test_the_checkpoint_still_saves_only_its_inputs(debug):
    model, blocks = stack_of(an_attribute)
    step(debug(model), blocks, x := leaf(64, 8))
    assert lazybwd.stats()["saved_bytes"][0] <= 2 * x.nbytes


def counting(block, x):
    HOLDER.calls += 1
    return block(x).sin()


def appending(block, x):
    STACK.append(len(STACK))
    return block(x).sin()


def undoing_only_one(block, x):
    HOLDER.is_on, HOLDER.scale = True, [3.0]
    HOLDER.scale = None
    return block(x).sin()


def pushing_more_than_it_pops(block, x):
    STACK.extend([1, 2])
    STACK.pop()
    return block(x).sin()


def resetting_to_another_value(block, x):
    HOLDER.calls = 5
    HOLDER.calls = 1
    return block(x).sin()


@pytest.mark.limit("A checkpointed function with a lasting side effect")
@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize(
    "layer", [counting, appending, undoing_only_one, pushing_more_than_it_pops, resetting_to_another_value]
)
def test_a_write_that_stays_happens_again_in_the_backward(layer, use_reentrant):
    (model, blocks), x, found = stack_of(layer, use_reentrant), leaf(4, 8), []
    for run in (model, torch.compile(model, backend=DEBUG)):
        blocks.zero_grad()
        HOLDER.__init__()
        STACK.clear()
        loss = run(x).sum()
        after_the_forward, HOLDER.is_on = state(), False
        loss.backward()
        found.append((after_the_forward, state(), grads(blocks)))
    assert found[0][:2] == found[1][:2]
    assert_same(found[1][2], found[0][2])
    (cause,) = lazybwd.explain().not_compiled
    assert cause["kind"] == "skipped" and "which eager does again in the backward" in cause["reason"]


def test_a_reset_counts_as_undoing_only_while_it_gives_the_old_value_back():
    def layer(block, x):
        HOLDER.calls, HOLDER.is_on = 1, True
        HOLDER.calls, HOLDER.is_on = 0, False
        return block(x).sin()

    model, _ = stack_of(layer)
    fn = torch.compile(model, backend=DEBUG)
    fn(leaf(4, 8)).sum().backward()
    assert lazybwd.explain().not_compiled == []
    HOLDER.is_on = True
    loss = fn(leaf(4, 8)).sum()
    HOLDER.is_on = True
    loss.backward()
    assert not HOLDER.is_on


@torch.library.custom_op("test_checkpoint_writes::scaled", mutates_args=())
def scaled(x: torch.Tensor) -> torch.Tensor:
    return x * (HOLDER.scale[0] if HOLDER.scale else 1)


scaled.register_fake(torch.empty_like)
scaled.register_autograd(lambda _, tangent: tangent)


@torch.compiler.allow_in_graph
def untraced(x):
    return x * (HOLDER.scale[0] if HOLDER.scale else 1)


class ReadsInItsBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, tangent):
        return tangent * (HOLDER.scale[0] if HOLDER.scale else 1)


def hooked(x):
    x.register_hook(lambda tangent: tangent * (HOLDER.scale[0] if HOLDER.scale else 1))
    return x


@pytest.mark.parametrize("reader", [scaled, untraced, ReadsInItsBackward.apply, hooked], ids=range(4))
def test_code_that_is_not_traced_sees_the_variable_as_in_eager(reader):
    def layer(block, x):
        with scaled_by([3.0]):
            return reader(block(x)).sin()

    (model, blocks), x = stack_of(layer), leaf(4, 8)
    assert_same(step(torch.compile(model, backend=DEBUG), blocks, x), step(model, blocks, x))


def test_such_code_is_no_obstacle_once_the_variable_is_back(debug):
    (model, blocks), x = stack_of(lambda block, x: scaled(a_context_manager(block, x))), leaf(4, 8)
    assert_same(step(debug(model, fullgraph=True), blocks, x), step(model, blocks, x))


def test_a_fault_that_dynamo_meets_only_past_the_write_leaves_the_checkpoint_in_eager():
    (model, blocks), x = stack_of(lambda block, x: a_tensor(block, x) * (2.0 / math.pi)), leaf(4, 8)
    assert_same(step(torch.compile(model, backend=DEBUG, dynamic=True), blocks, x), step(model, blocks, x))


def test_another_backend_still_refuses_the_write(debug):
    model, _ = stack_of(a_tensor)
    debug(model)(leaf(4, 8))
    with pytest.raises(Exception, match=r"(?i)side effect|mutating"):
        torch.compile(model, backend="aot_eager", fullgraph=True)(leaf(4, 8))
