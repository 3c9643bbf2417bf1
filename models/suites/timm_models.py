"""timm's models, and torchvision's Inception, used in the ways that people use them."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from models.settings import Settings
from models.task import Batch, Task, Workload, classification, regression_task

CLASSES = 10


def exists(name: str) -> bool:
    import timm

    return timm.is_model(name)


def create(name: str, pretrained: bool = False, **sizes: Any) -> Any:
    """Without dropout: Inductor draws other random numbers than eager, so results would not compare."""
    import timm

    return without_dropout(timm.create_model(name, pretrained=pretrained, **sizes))


def without_dropout(model: nn.Module) -> Any:
    for module in model.modules():
        for name in ("drop_prob", "drop_rate", *(["p"] if "Dropout" in type(module).__name__ else [])):
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)
    return model


def images(size: int, shape: tuple[int, ...], classes: int = CLASSES) -> Batch:
    return Batch((torch.randn(size, *shape),), target=torch.randint(classes, (size,)))


def _first(outputs: Any) -> Any:
    """In training some models, such as VOLO, return auxiliary outputs after the logits."""
    return outputs[0] if isinstance(outputs, tuple) else outputs


def classifier(name: str, settings: Settings) -> Task:
    model = create(name, settings.pretrained)
    batch = images(settings.batch_size or 8, model.pretrained_cfg["input_size"], model.num_classes or CLASSES)
    return Task(model, [batch], classification, _first)


def feature_level(model: nn.Module, size: int, side: int) -> Task:
    """A backbone that returns five levels, of which the loss reads the fourth."""
    return regression_task(model, Batch((torch.randn(size, 3, side, side),)), lambda levels: levels[3], by_hand=True)


def resnet18_features(settings: Settings) -> Task:
    """Its peak is in the forward, which must still run the unused fifth level to update its batch norms."""
    return feature_level(create("resnet18", settings.pretrained, features_only=True), settings.batch_size or 8, 224)


def input_gradients(task: Task) -> Task:
    """Saliency maps and adversarial examples: the weights could have gradients, and nobody asks for them."""
    batches = [batch.map_inputs(lambda x: x.requires_grad_()) for batch in task.batches]
    return replace(task, batches=batches, input_gradients_only=True)


def inception_without_auxiliary_loss(settings: Settings) -> Task:
    """The auxiliary head saves too little to be worth a later plan."""
    from torchvision.models import inception_v3

    model = inception_v3(weights="DEFAULT") if settings.pretrained else inception_v3(init_weights=False)
    batch = images(settings.batch_size or 2, (3, 299, 299))
    return Task(without_dropout(model), [batch], classification, _first, by_hand=True)


def resnet10(settings: Settings) -> Task:
    """ResNet-18 with one block a stage, which halves the compile."""
    batch = images(settings.batch_size or 8, (3, 128, 128))
    return Task(create("resnet18", layers=(1, 1, 1, 1)), [batch], classification)


# By default each block's last BatchNorm starts at zero, and so does every gradient before it.
SMALL_RESNET: dict[str, Any] = {"layers": (1, 1, 1, 1), "channels": (8, 8, 16, 16), "zero_init_last": False}
PATCHES: dict[str, Any] = {"img_size": 32, "patch_size": 8, "embed_dim": 32}
SMALL: dict[str, tuple[str, dict[str, Any]]] = {
    "resnet": ("resnet18", SMALL_RESNET),
    "cait": ("cait_xxs24_224", {**PATCHES, "depth": 1, "depth_token_only": 1, "num_heads": 2, "init_values": 0.5}),
    "convit": ("convit_tiny", {**PATCHES, "embed_dim": 8, "depth": 2, "local_up_to_layer": 1}),
    "convnext": ("convnext_atto", {"depths": (1, 1, 0, 0), "dims": (16, 24, 24, 24), "ls_init_value": 0.5}),
    "swin": (
        "swin_tiny_patch4_window7_224",
        {"img_size": 32, "window_size": 4, "embed_dim": 16, "depths": (2, 0), "num_heads": (2, 2)},
    ),
    "tnt": ("tnt_s_patch16_224", {**PATCHES, "inner_dim": 8, "depth": 1, "num_heads_outer": 2, "num_heads_inner": 2}),
}


def _small_task(model: nn.Module, settings: Settings) -> Task:
    return Task(model, [images(settings.batch_size or 4, (3, 32, 32))], classification)


def small(name: str, settings: Settings) -> Task:
    architecture, sizes = SMALL[name]
    return _small_task(create(architecture, num_classes=CLASSES, **sizes), settings)


def small_gmlp(settings: Settings) -> Task:
    from timm.layers import GatedMlp
    from timm.models.mlp_mixer import MlpMixer, SpatialGatingBlock

    sizes: dict[str, Any] = {**PATCHES, "num_blocks": 1, "mlp_ratio": 6, "num_classes": CLASSES}
    return _small_task(MlpMixer(block_layer=SpatialGatingBlock, mlp_layer=GatedMlp, **sizes), settings)


def small_volo(settings: Settings) -> Task:
    """One outlooker, one transformer block and one of class attention."""
    from timm.models.volo import VOLO

    sizes: dict[str, Any] = {"embed_dims": (16, 32), "num_heads": (2, 2), "stem_hidden_dim": 8, "post_layers": ("ca",)}
    return _small_task(VOLO([1, 1], img_size=32, num_classes=CLASSES, **sizes), settings)


def small_rexnet(settings: Settings) -> Task:
    """rexnet_100 up to the block that adds a shortcut to 50 of its 61 channels."""
    from timm.layers import ClassifierHead

    model = create("rexnet_100")
    model.features = model.features[:5]
    model.head = ClassifierHead(model.features[-1].out_channels, CLASSES)
    return _small_task(model, settings)


def small_resnet_features(settings: Settings) -> Task:
    return feature_level(create("resnet18", features_only=True, **SMALL_RESNET), settings.batch_size or 4, 32)


WORKLOADS = [
    Workload("resnet18_features", "timm", "target", resnet18_features),
    Workload("resnet10_classification", "timm", "control", resnet10),
    Workload("resnet10_input_gradients", "timm", "extra", lambda settings: input_gradients(resnet10(settings))),
    Workload("inception_no_aux", "timm", "extra", inception_without_auxiliary_loss),
    *(Workload(f"small_{name}", "timm", "accuracy", partial(small, name)) for name in SMALL),
    *(
        Workload(build.__name__, "timm", "accuracy", build)
        for build in (small_gmlp, small_volo, small_rexnet, small_resnet_features)
    ),
    Workload("small_input_gradients", "timm", "accuracy", lambda settings: input_gradients(small("resnet", settings))),
]
