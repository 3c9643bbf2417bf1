"""Hugging Face models, used in the ways that people use them."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.settings import Settings
from models.suites.huggingface_any import create, from_config, random_tokens, with_labels
from models.task import Batch, ByHand, Task, Workload, classification, regression, regression_task


def encoder(layers: int, width: int, heads: int, inner: int, **more: Any) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": heads}
    return {**sizes, "intermediate_size": inner, **more}


@dataclass(frozen=True)
class Size:
    config: dict[str, Any]
    batch: int
    length: int = 0
    weights: str | None = None
    """A repository with this architecture, and at least as many layers."""

    def create(self, kind: str, settings: Settings) -> Any:
        import transformers

        model_class = getattr(transformers, kind)
        return create(
            model_class, model_class.config_class(**self.config), self.weights if settings.pretrained else None
        )

    def tokens(self, model: Any, settings: Settings) -> Tensor:
        return random_tokens(model.config, settings.batch_size or self.batch, self.length)


def llama(layers: int, width: int, heads: int, inner: int, vocabulary: int) -> dict[str, Any]:
    extras = {"num_key_value_heads": heads // 3, "vocab_size": vocabulary, "tie_word_embeddings": True}
    return encoder(layers, width, heads, inner, **extras)


LLAMA = Size(llama(2, 576, 9, 1536, 49_152), 2, 256, "HuggingFaceTB/SmolLM2-135M")
MEDIUM_LLAMA = Size(llama(2, 384, 6, 1024, 4096), 4, 128)
SMALL_LLAMA = Size(llama(1, 48, 3, 96, 200), 2, 16)
WIDE_LLAMA = Size(encoder(3, 768, 12, 3072, vocab_size=2048, tie_word_embeddings=False), 1, 128)
"""Its gradients outweigh its activations, as a large model's do on a small micro-batch."""
SMALL_WIDE_LLAMA = Size(encoder(2, 48, 3, 192, vocab_size=200, tie_word_embeddings=False), 1, 16)
TINY_LLAMA = Size(encoder(2, 32, 2, 64, vocab_size=128), 2, 16)
"""Its arithmetic costs next to nothing, so only the host's work counts."""
MICRO_BATCHES = 4
CLIP = Size(encoder(4, 768, 12, 3072, image_size=224, patch_size=16), 2, weights="openai/clip-vit-base-patch16")
SMALL_CLIP = Size(encoder(2, 32, 2, 64, image_size=32, patch_size=8), 2)
BERT = Size(encoder(2, 384, 6, 1536, vocab_size=4096), 8, 128)


def _last_hidden_state(outputs: Any) -> Tensor:
    return outputs.hidden_states[-1]


def embeddings(size: Size, settings: Settings) -> Task:
    """A language model as a text encoder: its last hidden state, pooled. The logits are returned and unused."""
    model = size.create("LlamaForCausalLM", settings)
    ids = size.tokens(model, settings)
    target = torch.randn(len(ids), model.config.hidden_size)
    return Task(
        model,
        [Batch(kwargs={"input_ids": ids, "output_hidden_states": True}, target=target)],
        lambda hidden, batch: regression(hidden.mean(1), batch),
        _last_hidden_state,
        by_hand=True,
    )


def embeddings_in_one_graph(size: Size, settings: Settings) -> Task:
    """The model has been called before it is compiled, which few users do."""
    task = embeddings(size, settings)
    task.call_once()
    return task


class Distillation(nn.Module):
    """Stands for a training step, so it is not compiled itself."""

    def __init__(self, student: nn.Module, teacher: nn.Module) -> None:
        super().__init__()
        self.student, self.teacher = student, teacher

    def forward(self, **inputs: Any) -> tuple[Any, Any]:
        with torch.no_grad():
            target = self.teacher(**inputs)
        return self.student(**inputs), target


def distillation(size: Size, settings: Settings) -> Task:
    """A student learns the last hidden state of a frozen teacher that is twice as deep. Both also return logits."""
    deeper = replace(size, config={**size.config, "num_hidden_layers": 2 * size.config["num_hidden_layers"]})
    student, teacher = (each.create("LlamaForCausalLM", settings) for each in (size, deeper))
    return Task(
        Distillation(student, teacher.requires_grad_(False)),
        [Batch(kwargs={"input_ids": size.tokens(student, settings), "output_hidden_states": True})],
        lambda pair, _: F.mse_loss(*pair),
        lambda pair: tuple(map(_last_hidden_state, pair)),
        by_hand=True,
        edited=lambda model: Distillation(*(ByHand(each, _last_hidden_state) for each in model.children())),
        blocks=nn.Module.children,
    )


def labels(size: Size, settings: Settings) -> Task:
    model = size.create("LlamaForCausalLM", settings)
    return with_labels(model, [size.tokens(model, settings)])


def overhead(size: Size, settings: Settings) -> Task:
    return replace(labels(size, settings), by_hand=False, unread_outputs=True)


def accumulation(size: Size, settings: Settings) -> Task:
    model = size.create("LlamaForCausalLM", settings)
    task = with_labels(model, [size.tokens(model, settings) for _ in range(MICRO_BATCHES)])
    return replace(task, micro_batches=MICRO_BATCHES, by_hand=False)


def optimizer_in_hooks(size: Size, settings: Settings) -> Task:
    """As in PyTorch's tutorial on fusing the optimiser's step into the backward."""
    sgd = partial(torch.optim.SGD, lr=1e-3, foreach=False)
    return replace(labels(size, settings), optimizer_in_hooks=sgd, by_hand=False)


def _logits(outputs: Any) -> Tensor:
    return outputs.logits


def block_by_block(size: Size, settings: Settings) -> Task:
    model = size.create("LlamaForCausalLM", settings)
    batch = Batch(kwargs={"input_ids": size.tokens(model, settings)}, target=size.tokens(model, settings))
    return Task(model, [batch], classification, _logits, blocks=lambda model: model.model.layers)


def lora_padded(size: Size, settings: Settings) -> Task:
    """Each batch is padded to its own longest text, so its length changes from step to step."""
    from peft import LoraConfig, get_peft_model

    base = size.create("LlamaForCausalLM", settings)
    # By default half of LoRA's weights start at zero, which makes the gradients of the other half zero.
    model = get_peft_model(base, LoraConfig(r=8, target_modules=["q_proj", "v_proj"], init_lora_weights=False))
    batches = []
    for longest in (size.length, size.length * 3 // 4, size.length * 7 // 8):
        ids = size.tokens(base, settings)[:, :longest].contiguous()
        mask = torch.arange(longest) < torch.linspace(longest, longest // 2, len(ids))[:, None]
        target = ids.roll(-1, 1).masked_fill(~mask, -100)
        batches.append(Batch(kwargs={"input_ids": ids * mask, "attention_mask": mask.long()}, target=target))
    return Task(model, batches, classification, _logits)


def penultimate_layer(size: Size, settings: Settings) -> Task:
    """CLIP's vision tower, as LLaVA and diffusion models read it."""
    model = size.create("CLIPVisionModel", settings)
    side = model.config.image_size
    images = torch.randn(settings.batch_size or size.batch, 3, side, side)
    batch = Batch(kwargs={"pixel_values": images, "output_hidden_states": True})
    return regression_task(model, batch, lambda outputs: outputs.hidden_states[-2], by_hand=True)


def text_classification(size: Size, settings: Settings) -> Task:
    model = size.create("BertForSequenceClassification", settings)
    ids = size.tokens(model, settings)
    return Task(
        model, [Batch(kwargs={"input_ids": ids}, target=torch.randint(2, (len(ids),)))], classification, _logits
    )


SMALL = encoder(1, 32, 2, 64)
SMALL_TEXT = {**SMALL, "vocab_size": 200, "bos_token_id": 1, "eos_token_id": 2}
SMALL_VISION = {**SMALL, "image_size": 32, "patch_size": 8}
SMALL_CONFIGS: dict[str, dict[str, Any]] = {
    "bert": SMALL_TEXT,
    "gpt2": {"n_layer": 1, "n_embd": 32, "n_head": 2, "vocab_size": 200, "bos_token_id": 1, "eos_token_id": 2},
    "t5": {"num_layers": 1, "d_model": 32, "d_kv": 16, "d_ff": 64, "num_heads": 2, "vocab_size": 200},
    "longformer": {**SMALL_TEXT, "attention_window": 8},
    "clip": {"text_config": SMALL_TEXT, "vision_config": SMALL_VISION, "projection_dim": 16},
    "vit": SMALL_VISION,
}


def small(model_type: str, settings: Settings) -> Task:
    from transformers import AutoConfig

    return from_config(AutoConfig.for_model(model_type, **SMALL_CONFIGS[model_type]), settings.batch_size or 2, 32)


_workload = partial(Workload, suite="huggingface")
WORKLOADS = [
    _workload("llama_hidden_states", group="target", build=partial(embeddings, LLAMA)),
    _workload("llama_hidden_states_one_graph", group="target", build=partial(embeddings_in_one_graph, LLAMA)),
    _workload("llama_distillation", group="target", build=partial(distillation, LLAMA)),
    _workload("llama_labels", group="target", build=partial(labels, LLAMA)),
    _workload("llama_accumulation", group="target", build=partial(accumulation, WIDE_LLAMA)),
    _workload("llama_optimizer_in_hooks", group="target", build=partial(optimizer_in_hooks, WIDE_LLAMA)),
    _workload("clip_penultimate", group="target", build=partial(penultimate_layer, CLIP)),
    _workload("bert_classification", group="control", build=partial(text_classification, BERT)),
    _workload("llama_lora_padded", group="control", build=partial(lora_padded, MEDIUM_LLAMA)),
    _workload("llama_blocks", group="control", build=partial(block_by_block, MEDIUM_LLAMA)),
    _workload("tiny_llama_labels", group="overhead", build=partial(overhead, TINY_LLAMA)),
    *(_workload(f"small_{name}", group="accuracy", build=partial(small, name)) for name in SMALL_CONFIGS),
    _workload("small_llama", group="accuracy", build=partial(labels, SMALL_LLAMA)),
    _workload("small_llama_hidden_states", group="accuracy", build=partial(embeddings, SMALL_LLAMA)),
    _workload("small_llama_distillation", group="accuracy", build=partial(distillation, SMALL_LLAMA)),
    _workload("small_llama_accumulation", group="accuracy", build=partial(accumulation, SMALL_WIDE_LLAMA)),
    _workload("small_llama_optimizer_in_hooks", group="accuracy", build=partial(optimizer_in_hooks, SMALL_WIDE_LLAMA)),
    _workload("small_llama_lora_padded", group="accuracy", build=partial(lora_padded, SMALL_LLAMA)),
    _workload(
        "small_llama_blocks",
        group="accuracy",
        build=partial(block_by_block, replace(SMALL_LLAMA, config=llama(2, 48, 3, 96, 200))),
    ),
    _workload("small_clip_penultimate", group="accuracy", build=partial(penultimate_layer, SMALL_CLIP)),
]
