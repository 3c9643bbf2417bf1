"""timm's models and optimisers, and the compile inside torchvision."""

import runpy

import pytest
import torch
from support.ways_in import DEBUG, assert_lazybwd_ran, assert_same_weights, clean_slate  # noqa: F401

import lazybwd


def train_timm(optimizer_name, compile):
    timm, optim = pytest.importorskip("timm"), pytest.importorskip("timm.optim")
    torch.manual_seed(0)
    model = timm.create_model("test_vit", img_size=32, embed_dim=16, depth=1, num_classes=3)
    optimizer = optim.create_optimizer_v2(model, optimizer_name, lr=0.01, weight_decay=0.05)
    compiled = compile(model)
    for _ in range(3):
        optimizer.zero_grad()
        images = torch.randn(2, 3, 32, 32).contiguous(memory_format=torch.channels_last)
        torch.nn.functional.cross_entropy(compiled(images), torch.tensor([0, 2])).backward()
        optimizer.step()
    return model


# Kron compiles its own update.
@pytest.mark.parametrize("optimizer", ["sgdw", pytest.param("kron", marks=pytest.mark.slow)])
def test_a_timm_model_and_optimiser_end_with_eagers_weights(optimizer):
    with torch.compiler.set_stance("force_eager"):
        expected = train_timm(optimizer, lambda model: model)
    with lazybwd.enable(backend=DEBUG):
        model = train_timm(optimizer, lambda model: torch.compile(model, backend="inductor", mode=None))
    assert_same_weights(model, expected)
    assert_lazybwd_ran()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*found in sys.modules:RuntimeWarning")
def test_torchvisions_own_compile_of_roi_align_keeps_its_gradient():
    torchvision = pytest.importorskip("torchvision")
    # What `roi_align` calls on a GPU when algorithms must be deterministic; a fresh one, since it compiles only once.
    deterministic = runpy.run_module("torchvision.ops.roi_align")["_roi_align"]
    features = torch.randn(1, 2, 8, 8, requires_grad=True)
    boxes = torch.tensor([[0, 1.0, 1.0, 6.0, 5.0], [0, 0.5, 2.0, 4.0, 7.0]])
    with lazybwd.enable(backend=DEBUG):
        output = deterministic(features, boxes, 1.0, 3, 3, 2, False)
    expected = torchvision.ops.roi_align(features, boxes, 3, sampling_ratio=2)
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), features) for y in (output, expected)))
    assert_lazybwd_ran()
