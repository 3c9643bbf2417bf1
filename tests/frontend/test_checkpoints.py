"""Checkpoints pass between a model from `lazybwd.compile` and the plain one."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from support.ways_in import DEBUG, Net, assert_lazybwd_ran, assert_same_weights, clean_slate, train  # noqa: F401
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

import lazybwd


def compiled(model):
    return lazybwd.compile(model, backend=DEBUG)


def parent(child):
    return nn.ModuleDict({"child": child, "child2": nn.Linear(2, 2)})


def through_a_file(value, **keywords):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **keywords)


placements = pytest.mark.parametrize(
    "build",
    [
        lambda model, compile: compile(model),
        lambda model, compile: parent(compile(model)),
        lambda model, compile: compile(parent(compile(model))),
        lambda model, compile: parent(compile(parent(compile(model)))),
    ],
    ids=["alone", "in a parent", "in a compiled parent", "two deep"],
)


def plain(model):
    return model


@placements
def test_a_checkpoint_loads_strictly_in_both_directions(build):
    for source, target in [
        (build(Net(1), compiled), build(Net(2), plain)),
        (build(Net(3), plain), build(Net(4), compiled)),
    ]:
        checkpoint = through_a_file(source.state_dict())
        keys = list(checkpoint)
        target.load_state_dict(checkpoint, strict=True)
        assert list(checkpoint) == keys == list(target.state_dict())
        assert_same_weights(target, source)


@placements
def test_a_checkpoint_from_stock_compile_loads_too(build):
    source, target = build(Net(1), lambda model: torch.compile(model, backend="eager")), build(Net(2), compiled)
    target.load_state_dict(source.state_dict())
    torch.testing.assert_close(list(target.parameters()), list(source.parameters()))


@placements
def test_missing_and_unexpected_keys_are_named_as_in_the_plain_model(build):
    checkpoint = build(Net(), plain).state_dict()
    first = next(iter(checkpoint))
    checkpoint[first + "_typo"] = checkpoint.pop(first)
    model = build(Net(), compiled)
    assert tuple(model.load_state_dict(checkpoint, strict=False)) == ([first], [first + "_typo"])
    with pytest.raises(RuntimeError, match=f'Missing key.*"{first}"'):
        model.load_state_dict(checkpoint)


@placements
def test_modules_load_with_their_saved_version_and_extra_state(build):
    class Versioned(nn.Linear):
        _version = 7

        def get_extra_state(self):
            return "extra"

        def set_extra_state(self, state):
            loaded.append(state)

        def _load_from_state_dict(self, state_dict, prefix, local_metadata, *rest):
            loaded.append(local_metadata.get("version"))
            super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)

    loaded = []
    checkpoint = build(nn.Sequential(Versioned(2, 2)), plain).state_dict()
    build(nn.Sequential(Versioned(2, 2)), compiled).load_state_dict(checkpoint)
    assert loaded == [7, "extra"]


@placements
def test_assign_fills_a_model_on_the_meta_device(build):
    source, target = build(Net(1), plain), build(Net(2), compiled).to("meta")
    target.load_state_dict(source.state_dict(), assign=True)
    assert_same_weights(target, source)


@placements
def test_distributed_checkpoint_passes_plain_keys_in_both_directions(build):
    source, middle, target = build(Net(1), compiled), build(Net(2), plain), build(Net(3), compiled)
    middle.load_state_dict(get_model_state_dict(source))
    set_model_state_dict(target, middle.state_dict())
    assert_same_weights(target, source)


def test_checkpoint_hooks_run_once_and_see_plain_keys():
    model, seen = compiled(nn.Linear(2, 2, bias=False)), []
    model.register_state_dict_post_hook(lambda module, state, *rest: seen.append(list(state)))
    model.register_load_state_dict_pre_hook(lambda module, state, *rest: seen.append(list(state)))
    model.load_state_dict(model.state_dict())
    assert seen == [["weight"], ["weight"]]


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), lambda m: through_a_file(m, weights_only=False)],
    ids=["deepcopy", "pickle", "torch.save"],
)
def test_a_copy_is_independent_compiled_and_has_plain_keys(duplicate):
    original = compiled(Net())
    assert_same_weights(train(duplicate(original)), train(Net()))
    assert_same_weights(original, Net())
    assert_lazybwd_ran()


def test_the_original_modules_checkpoints_are_unchanged():
    model = Net()
    compiled(model).load_state_dict(Net(1).state_dict())
    assert_same_weights(model, Net(1))
    with pytest.raises(RuntimeError, match="Unexpected key"):
        model.load_state_dict(torch.compile(Net(), backend="eager").state_dict())


def test_the_compiled_module_is_freed_without_the_garbage_collector():
    model = compiled(Net())
    reference = weakref.ref(model)
    gc.disable()
    try:
        del model
        assert reference() is None
    finally:
        gc.enable()
