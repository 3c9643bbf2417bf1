"""Fine-tune timm's ResNet-18 with Lightning, to tell the directions of noisy stripes apart."""

from typing import Any

import lightning
import timm
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from models.trainers.jobs import common

CLASSES, SIZE, BATCH = 8, 128, 16


def stripes(count: int) -> TensorDataset:
    labels = torch.randint(CLASSES, (count,))
    angles, line = (labels * torch.pi / CLASSES).view(-1, 1, 1, 1), torch.arange(SIZE) / 3
    waves = torch.sin(angles.cos() * line + angles.sin() * line[:, None])
    return TensorDataset(waves + torch.randn(count, 3, SIZE, SIZE), labels)


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.backbone = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=CLASSES)

    def training_step(self, batch: list[Tensor], _: int) -> Tensor:
        loss = F.cross_entropy(self.backbone(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def validation_step(self, batch: list[Tensor], _: int) -> None:
        self.log("accuracy", (self.backbone(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


class EvaluateTwice(lightning.Callback):
    def on_train_batch_start(self, trainer: lightning.Trainer, *_: Any) -> None:
        if trainer.global_step == common.FIRST_EVALUATION:
            trainer.val_check_batch = trainer.max_steps


def main() -> None:
    flags = common.parser(__doc__).parse_args()
    lightning.seed_everything(0)
    model: Any = Classifier()
    trainer = lightning.Trainer(
        accelerator=flags.device,
        devices=1,
        precision="bf16-mixed" if flags.bf16 else "32-true",
        max_steps=flags.steps,
        gradient_clip_val=1.0,
        val_check_interval=min(common.FIRST_EVALUATION, flags.steps),
        num_sanity_val_steps=0,
        callbacks=[EvaluateTwice(), ModelCheckpoint(flags.output, monitor="accuracy", mode="max")],
        logger=False,
        enable_progress_bar=False,
    )
    held_out, train = DataLoader(stripes(2 * BATCH), BATCH), DataLoader(stripes(flags.steps * BATCH), BATCH)
    trainer.fit(torch.compile(model) if flags.compile else model, train, held_out)  # type: ignore[arg-type]
    common.finish(flags.steps * BATCH)


if __name__ == "__main__":
    main()
