"""Two training recipes that broke compiled backwards, on small timm backbones."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.settings import Settings
from models.suites.timm_models import PATCHES, create
from models.task import Batch, Task, Workload, classification, regression


class MaskedViT(nn.Module):
    """V-JEPA's encoder, which sees only the patches that a mask keeps."""

    def __init__(self) -> None:
        super().__init__()
        sizes = {**PATCHES, "patch_size": 4, "depth": 1, "num_heads": 2}
        self.vit = create("vit_tiny_patch16_224", num_classes=0, class_token=False, global_pool="", **sizes)

    def forward(self, images: Tensor, keep: Tensor) -> Tensor:
        tokens = self.vit.patch_embed(images) + self.vit.pos_embed
        kept = tokens.gather(1, keep.unsqueeze(-1).expand(-1, -1, tokens.size(-1)))
        return self.vit.norm(self.vit.blocks(kept))


def vjepa(settings: Settings) -> Task:
    model, size = MaskedViT(), settings.batch_size or 4
    patches, width = model.vit.pos_embed.shape[1:]
    batches = [
        Batch(
            (torch.randn(size, 3, 32, 32), torch.stack([torch.randperm(patches)[:length] for _ in range(size)])),
            target=torch.randn(size, width),
        )
        for length in (47, 36, 12, 42)
    ]
    return Task(model, batches, lambda tokens, batch: regression(tokens.mean(1), batch))


class MoCo(nn.Module):
    """A query encoder, a key encoder that trails it without gradients, and a queue of earlier keys."""

    queue: Tensor

    def __init__(self) -> None:
        super().__init__()
        resnet = create("resnet50", layers=(1, 1, 1, 1), channels=(4, 4, 4, 4), zero_init_last=False)
        stem = (resnet.conv1, resnet.bn1, resnet.act1, resnet.maxpool)
        self.query = nn.Sequential(*stem, resnet.layer1, resnet.global_pool, nn.Linear(16, 16))
        self.key = copy.deepcopy(self.query).requires_grad_(False)
        self.register_buffer("queue", F.normalize(torch.randn(32, 16)))

    def forward(self, view: Tensor, other_view: Tensor) -> Tensor:
        queries = F.normalize(self.query(view))
        with torch.no_grad():
            keys = F.normalize(self.key(other_view))
        logits = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ self.queue.clone().T], 1)
        self.queue.copy_(torch.cat([keys, self.queue])[: len(self.queue)])
        return logits / 0.07

    def update_key_encoder(self) -> None:
        """Rebinding `.data`, as MoCo does, is free to change the strides of a 1x1 weight's size-1 dimensions."""
        for query, key in zip(self.query.parameters(), self.key.parameters()):
            key.data = key.data * 0.999 + query.data * 0.001


def moco(settings: Settings) -> Task:
    size = settings.batch_size or 4
    batch = Batch((torch.randn(size, 3, 32, 32), torch.randn(size, 3, 32, 32)), target=torch.zeros(size).long())
    return Task(MoCo(), [batch], classification, before_step=MoCo.update_key_encoder)


WORKLOADS = [Workload("small_vjepa", "timm", "accuracy", vjepa), Workload("small_moco", "timm", "accuracy", moco)]
