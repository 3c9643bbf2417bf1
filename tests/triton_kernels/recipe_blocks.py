"""Lowers real models' blocks for sm_90 with stock and with lazybwd, for tangents in many layouts."""

import functools
import math

import torch
import torch.nn.functional as F
import whole_graphs
from torch.func import functional_call
from triton_harness import write_report
from whole_graphs import CUDA, Compiled

from lazybwd._torch.aot.capture import StockOnly
from lazybwd._torch.fx.symbols import new_symbol
from lazybwd.graph.specs import TensorSpec, module_calling

BATCH, TOKENS, WIDTH = 16, 512, 768


def empty(*size, dtype):
    return torch.empty(size, dtype=dtype, device="meta")


TANGENTS = {
    "transposed": lambda size, dtype: empty(*size[:-2], size[-1], size[-2], dtype=dtype).mT,
    "batch second": lambda size, dtype: empty(size[1], size[0], *size[2:], dtype=dtype).transpose(0, 1),
    "second dimension last": lambda size, dtype: empty(size[0], *size[2:], size[1], dtype=dtype).movedim(-1, 1),
    "half of a cat": lambda size, dtype: empty(*size[:-1], 2 * size[-1], dtype=dtype)[..., size[-1] :],
    "one more column": lambda size, dtype: empty(*size[:-1], size[-1] + 1, dtype=dtype)[..., :-1],
    "misaligned": lambda size, dtype: empty(*size[:-1], size[-1] + 8, dtype=dtype)[..., 3:-5],
    "every other column": lambda size, dtype: empty(*size, 2, dtype=dtype)[..., 0],
    "pooled": lambda size, dtype: empty(*size[:-2], 1, size[-1], dtype=dtype).expand(size),
    "summed": lambda size, dtype: empty(dtype=dtype).expand(size),
}


def flash_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, **_):
    """What an H100 would choose. The choice itself needs a driver."""
    return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]


def llama_block():
    from transformers.models.llama import modeling_llama

    sizes = {"hidden_size": WIDTH, "intermediate_size": 2048, "num_attention_heads": 12}
    layer = modeling_llama.LlamaDecoderLayer(modeling_llama.LlamaConfig(**sizes, attn_implementation="sdpa"), 0)
    return layer, (BATCH, TOKENS, WIDTH), lambda x: {"position_embeddings": [x.new_ones(1, TOKENS, 64)] * 2}


def vit_block():
    from timm.models.vision_transformer import Block

    return Block(WIDTH, 12, qkv_bias=True), (BATCH, 197, WIDTH), lambda _: {}


def resnet_block():
    from timm.models.resnet import BasicBlock

    return BasicBlock(128, 128), (32, 128, 28, 28), lambda _: {}


def layer(make, *size):
    return lambda: (make(), size, lambda _: {})


REGIONS = {
    "llama block": (llama_block, torch.bfloat16),
    "vit block": (vit_block, torch.bfloat16),
    "resnet block": (resnet_block, torch.bfloat16),
    "layer norm": (layer(lambda: torch.nn.LayerNorm(WIDTH), 8, 1024, WIDTH), torch.float32),
    "softmax": (layer(lambda: torch.nn.Softmax(-1), 8, 1024, WIDTH), torch.bfloat16),
    "linear": (layer(lambda: torch.nn.Linear(128, 128), 256, 128), torch.bfloat16),
    "linear on 129 rows": (layer(lambda: torch.nn.Linear(128, 128), 129, 128), torch.bfloat16),
}


def beside_stock(make, dtype):
    with torch.device("meta"):
        module, size, keywords = make()
    state = module.to(dtype).state_dict(keep_vars=True)

    def inputs(_):
        values = [empty(*size, dtype=dtype).requires_grad_(), *state.values()]
        return [torch.empty(v.shape, dtype=v.dtype, device=CUDA).requires_grad_(v.requires_grad) for v in values]

    compiled = Compiled(lambda x, *values: functional_call(module, dict(zip(state, values)), x, keywords(x)), inputs)
    dense, _ = compiled.backward(empty(*size, dtype=dtype))
    report = {
        "launches": {"stock": compiled.stock.launches, "lazybwd": dense.launches},
        "forward launches": {"stock": compiled.stock_forward.launches, "lazybwd": compiled.forward.launches},
        "dense": {"stock": compiled.stock.bytes_moved, "lazybwd": dense.bytes_moved, "copied": False},
    }
    for name, make_tangent in TANGENTS.items():
        tangent = make_tangent(size, dtype)
        variant, copied = compiled.backward(tangent)
        distinct = math.prod(n for n, step in zip(size, tangent.stride()) if step)
        copy = 0 if tangent.is_contiguous() else (distinct + tangent.numel()) * dtype.itemsize
        report[name] = {
            "stock": compiled.stock.bytes_moved + copy,
            "lazybwd": variant.bytes_moved + copy * copied,
            "copied": copied,
        }
    return report


def bounded_softmax():
    """As after `mark_dynamic(x, 1, max=512)`."""

    def inputs(shapes):
        columns, symbol = shapes.symints[0], new_symbol("columns")
        torch._check(columns <= 512)
        x = shapes.example(TensorSpec((4096, symbol), (symbol, 1), 0, torch.float32, CUDA), {symbol: columns})
        return [columns, x.requires_grad_()]

    compiled, tangent = Compiled(lambda _, x: x.softmax(-1), inputs, [256]), empty(4096, 256, dtype=torch.float32)
    report = {"stock": compiled.stock_forward.launches + compiled.stock.launches}
    report["first plan"] = compiled.forward.launches + compiled.backward(tangent)[0].launches
    plan, forward = compiled.later_plan([256, tangent])
    report["later plan"] = forward.launches + compiled.backward(tangent, plan)[0].launches
    return report


def dynamic_linear():
    """One layout, whose rows are aligned in one call and not in the next."""

    def inputs(shapes):
        rows, symbol = shapes.symints[0], new_symbol("rows")
        x = shapes.example(TensorSpec((symbol, 128), (128, 1), 0, torch.bfloat16, CUDA), {symbol: rows})
        return [rows, x.requires_grad_(), x.new_empty(128, 128).requires_grad_()]

    compiled = Compiled(lambda _, x, weight: x @ weight, inputs, [256])
    widths = (256, 129, 136)
    return {"copied": [compiled.backward(empty(256, n, dtype=torch.bfloat16)[:, :128])[1] for n in widths]}


def checkpointed_attention(dropout):
    """Under CUDA graphs. Gives lazybwd's reason for leaving it to stock, if it has one."""
    block = module_calling(lambda x: (flash_attention(x.sin(), x, x, dropout_p=dropout),), 1, 1)

    def inputs(_):
        return [torch.empty(2, 4, 128, 64, dtype=torch.bfloat16, device=CUDA).requires_grad_()]

    def region(x):
        return torch.ops.higher_order.tag_activation_checkpoint(block, x, use_reentrant=False)[0].tanh()

    try:
        Compiled(region, inputs, mode="reduce-overhead")
    except StockOnly as reason:
        return {"left to stock": str(reason)}
    return {"left to stock": None}


CASES = {name: functools.partial(beside_stock, *region) for name, region in REGIONS.items()}
CASES["bounded softmax"] = bounded_softmax
CASES["dynamic linear"] = dynamic_linear
CASES["checkpointed attention"] = functools.partial(checkpointed_attention, 0.0)
CASES["checkpointed attention with dropout"] = functools.partial(checkpointed_attention, 0.5)

if __name__ == "__main__":
    whole_graphs.set_up()
    F.scaled_dot_product_attention = flash_attention
    write_report(CASES)
