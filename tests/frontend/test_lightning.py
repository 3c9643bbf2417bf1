"""Lightning and Fabric, which wrap `torch.compile` themselves."""

import runpy

import pytest
import torch
from support.ways_in import (  # noqa: F401
    DEBUG,
    Net,
    assert_lazybwd_ran,
    assert_same_weights,
    batches,
    clean_slate,
    record_backend_calls,
    train,
)

import lazybwd

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:.*found in sys.modules:RuntimeWarning")


@pytest.fixture
def lightning():
    """Lightning without its wrapper of torch.compile, which must not leak into other tests."""
    original = torch.compile
    module = pytest.importorskip("lightning")
    torch.compile = original
    yield module
    torch.compile = original


def wrap_as_importing_lightning_does():
    unwrapped = torch.compile
    runpy.run_module("lightning.fabric.wrappers")
    assert torch.compile.__wrapped__ is unwrapped


def train_with_fabric(lightning, model):
    fabric = lightning.Fabric(accelerator="cpu", devices=1)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9))
    for batch in batches():
        optimizer.zero_grad()
        fabric.backward(model(batch).square().mean())
        optimizer.step()
    return model


@pytest.mark.parametrize("enabled_first", [True, False], ids=["enable, import", "import, enable"])
def test_fabric_compiles_again_with_lazybwd_and_keeps_its_wrapper_afterwards(lightning, enabled_first):
    if not enabled_first:
        wrap_as_importing_lightning_does()
    with lazybwd.enable(backend=DEBUG):
        if enabled_first:
            wrap_as_importing_lightning_does()
        model = train_with_fabric(lightning, torch.compile(Net(), fullgraph=True))
    assert_same_weights(model, train(Net()))
    assert_lazybwd_ran()

    stock = torch.compile(Net(), dynamic=True)
    assert stock._compile_kwargs == {"dynamic": True}
    assert torch._dynamo.eval_frame.innermost_backend(stock.dynamo_ctx.callback).compiler_name == "inductor"


def test_fabric_trains_a_model_from_lazybwd_compile(lightning):
    wrap_as_importing_lightning_does()
    model = train_with_fabric(lightning, lazybwd.compile(Net(), backend=DEBUG))
    assert_same_weights(model, train(Net()))
    assert_lazybwd_ran()


def test_fabric_compiles_again_with_the_same_mode_and_options(lightning, monkeypatch):
    backend_calls = record_backend_calls(monkeypatch)
    wrap_as_importing_lightning_does()
    train_with_fabric(lightning, lazybwd.compile(Net(), mode="max-autotune", max_variants=4))
    expected = {**torch._inductor.list_mode_options("max-autotune"), "max_variants": 4}
    assert backend_calls == [("lazybwd", {"options": expected})]


@pytest.mark.parametrize("way", ["compile", "enable"])
def test_the_trainer_ends_with_eagers_weights_and_a_plain_checkpoint(lightning, tmp_path, way):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            loss = self.net(batch).square().mean()
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)

    wrap_as_importing_lightning_does()
    if way == "compile":
        compiled = lazybwd.compile(Module(), backend=DEBUG)
    else:
        lazybwd.enable(backend=DEBUG)
        compiled = torch.compile(Module())
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, default_root_dir=tmp_path, logger=False, enable_progress_bar=False
    )
    trainer.fit(compiled, torch.utils.data.DataLoader(batches(), batch_size=None))
    restored = Module.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert_same_weights(restored.net, train(Net()))
    breaks = [cause for cause in lazybwd.explain().not_compiled if cause["kind"] == "graph break"]
    assert breaks and all(cause["advice"].startswith("That code is part of lightning") for cause in breaks)
    assert_lazybwd_ran()
