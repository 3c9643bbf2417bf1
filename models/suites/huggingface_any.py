"""A task for any Hugging Face config: its model, inputs that fit it, and the loss that people would train it with."""

import inspect
import os
from typing import Any

import torch
from torch import Tensor

from models.settings import Settings
from models.task import Batch, Task, regression_task

LANGUAGE_HEADS = ("SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM")


def without_dropout(config: Any) -> Any:
    """Inductor draws other random numbers than eager, so results would not compare."""
    for name, value in vars(config).items():
        if "drop" in name and isinstance(value, float):
            setattr(config, name, 0.0)
        elif hasattr(value, "model_type"):
            without_dropout(value)
    return config


def create(kind: Any, config: Any, weights: str | None = None) -> Any:
    """A model of this class, ready to train, with random weights unless a repository is named."""
    config = without_dropout(config)
    config.use_cache = False
    model = kind.from_pretrained(weights, config=config, dtype=torch.float32) if weights else kind(config)
    if kind.__name__ == "GPT2LMHeadModel":
        model.loss_type = "ForCausalLM"  # left unset, it logs a warning, which breaks the graph
    return model.train()


def own_loss(loss: Tensor, batch: Batch) -> Tensor:
    return loss


def with_labels(model: Any, tokens: list[Tensor], **kwargs: Any) -> Task:
    """The model computes the loss itself, and also returns logits that nobody reads."""
    batches = [Batch(kwargs={"input_ids": ids, "labels": ids.clone(), **kwargs}) for ids in tokens]
    return Task(model, batches, own_loss, lambda outputs: outputs.loss, by_hand=True)


def random_tokens(config: Any, size: int, length: int) -> Tensor:
    return torch.randint(3, config.vocab_size, (size, length))  # the lowest are padding and the like


def _model_class(config: Any) -> Any:
    import transformers
    from transformers.models.auto import modeling_auto

    heads = (*LANGUAGE_HEADS, "IMAGE_CLASSIFICATION") if not hasattr(config, "text_config") else ()
    tables = [getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES") for head in heads]
    if hasattr(config, "num_mel_bins"):  # a speech model's causal head is only its decoder
        tables = []
    names = [*(config.architectures or ()), *(t.get(config.model_type) for t in tables)]
    for name in (*names, modeling_auto.MODEL_MAPPING_NAMES.get(config.model_type)):
        first: Any = name[0] if isinstance(name, tuple) else name
        if first and hasattr(transformers, first):
            return getattr(transformers, first)
    raise ValueError(f"transformers has no model for a config of type {config.model_type}")


def _inputs(model: Any, size: int, length: int) -> dict[str, Tensor]:
    config, accepted = model.config, inspect.signature(model.forward).parameters
    text, vision = getattr(config, "text_config", config), getattr(config, "vision_config", config)
    length = min(length, getattr(text, "max_position_embeddings", None) or length)
    wanted = {model.main_input_name}
    if hasattr(model, "logit_scale"):  # two towers, which both need data
        wanted |= {"input_ids", "pixel_values"}
    if config.is_encoder_decoder and "decoder_input_ids" in accepted:
        wanted.add("decoder_input_ids")
    side = getattr(vision, "image_size", 224)
    image = (getattr(vision, "num_channels", 3), *((side, side) if isinstance(side, int) else side))
    makers = {
        "input_ids": lambda: random_tokens(text, size, length),
        "decoder_input_ids": lambda: random_tokens(getattr(config, "decoder", text), size, length),
        "pixel_values": lambda: torch.randn(size, *image),
        "input_values": lambda: torch.randn(size, 16_000),
        "input_features": lambda: torch.randn(size, config.num_mel_bins, 2 * config.max_source_positions),
    }
    if unknown := wanted - makers.keys():
        raise ValueError(f"cannot make up {', '.join(unknown)}: write a Task, and pass it as --only MODULE:FUNCTION")
    return {name: make() for name, make in makers.items() if name in wanted}


def from_config(config: Any, size: int, length: int = 128, weights: str | None = None) -> Task:
    """A language model trains on `labels`. Any other has its first output fitted to a target."""
    from transformers.models.auto import modeling_auto

    model = create(_model_class(config), config, weights)
    inputs = _inputs(model, size, length)
    tables = [getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES") for head in LANGUAGE_HEADS]
    if "input_ids" in inputs and any(type(model).__name__ in table.values() for table in tables):
        return with_labels(model, [inputs.pop("input_ids")], **inputs)
    return regression_task(model, Batch(kwargs=inputs), lambda outputs: outputs[0])


def any_model(name: str, settings: Settings) -> Task:
    """`name` is a model type such as bert, a repository, a folder or a config file."""
    from transformers import CONFIG_MAPPING, AutoConfig

    if name in CONFIG_MAPPING:
        if settings.pretrained:
            raise ValueError(f"{name} is a model type, and has no weights: name a repository")
        config = AutoConfig.for_model(name)
    elif "/" in name or os.path.exists(name):
        config = AutoConfig.from_pretrained(name)
    else:
        raise ValueError(f"{name} is not a workload, a timm model, a Hugging Face model type, OWNER/NAME or a path")
    return from_config(config, settings.batch_size or 2, weights=name if settings.pretrained else None)
