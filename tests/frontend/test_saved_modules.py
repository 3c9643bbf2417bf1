"""A module that any release saved whole, with `torch.save(lazybwd.compile(model))`, still loads and runs."""

import io
import pickletools
import zipfile
from pathlib import Path

import pytest
import torch
from support import assert_same, grads
from torch import nn

import lazybwd


@pytest.fixture(params=["0a1e12e", "d7978d5"])
def file(request):
    files = sorted(Path(__file__).with_name("saved_modules").glob(f"{request.param}/torch-*.pt"))
    return [file for file in files if torch.__version__ >= file.stem.removeprefix("torch-")][-1]


@pytest.mark.parametrize("name", ["default", "debug"])
def test_it_has_its_weights_and_plain_keys_and_trains_through_lazybwd(file, name):
    saved = torch.load(file, weights_only=False)
    loaded, plain = saved[name], nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2))
    plain.load_state_dict(saved["weights"])
    assert list(loaded.state_dict()) == list(plain.state_dict())
    x = torch.randn(5, 4)
    for model in (loaded, plain):
        model(x).square().sum().backward()
    assert_same(grads(loaded), grads(plain))
    assert lazybwd.stats()["variants"] == 1


def test_it_has_its_options(file):
    loaded = torch.load(file, weights_only=False)["debug"]  # Saved with max_variants=1.
    first, *_, last = loaded.parameters()
    torch.autograd.grad(loaded(torch.randn(5, 4)).sum(), first)
    torch.autograd.grad(loaded(torch.randn(5, 4)).sum(), last)
    assert lazybwd.stats()["variants"] == 1  # By default, each of those gradients would have its own.


def our_names_in(file):
    with zipfile.ZipFile(file) as archive:
        data = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    return {name for code, name, _ in pickletools.genops(data) if code.name == "GLOBAL" and name.startswith("lazybwd")}


def test_a_module_saved_today_names_no_more_of_lazybwd(file):
    """Whatever it names can never move."""
    today = io.BytesIO()
    torch.save(lazybwd.compile(nn.Linear(2, 2), keep_inputs=True), today)
    assert our_names_in(today) == our_names_in(file)
    assert our_names_in(today) == {"lazybwd._torch.plain_keys _rebuild", "lazybwd.backend Backend"}
