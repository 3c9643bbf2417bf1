"""One block of masked attention, as a function of its inputs and weights, for the recipes that skip dead rows."""

import re

import torch
import torch.nn.functional as F
from support.thresholds import ROW_THRESHOLDS, patched

BATCH, WIDTH, HEADS = 3, 16, 2
WEIGHTS = [(3 * WIDTH, WIDTH), (WIDTH, WIDTH), (2 * WIDTH, WIDTH), (WIDTH, 2 * WIDTH)]
"""The sizes of the weights of its linear layers."""
_WORK = r"triton|mm|_scaled_dot_product_\w+"


def masked(query, key, value, mask):
    return F.scaled_dot_product_attention(query, key, value, mask[:, None, None])


def hidden_states(x, mask, qkv, out, up, down, attend=masked):
    heads = F.linear(F.layer_norm(x, (WIDTH,)), qkv).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
    x = x + F.linear(attend(heads[0], heads[1], heads[2], mask).transpose(1, 2).flatten(2), out)
    return x + F.linear(F.silu(F.linear(x, up)), down)


def pooled(hidden, mask):
    return ((hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)).square().mean()


def loss(x, mask, *weights, attend=masked):
    return pooled(hidden_states(x, mask, *weights, attend=attend), mask)


def mask_of(lengths, longest):
    return torch.arange(longest) < torch.tensor(lengths)[:, None]


def few_rows():
    return patched(ROW_THRESHOLDS)


def summary_of(code):
    """What Inductor's wrapper calls, in order, and how many of its kernels load from an address that they computed."""
    body = re.sub(r"#.*", "", code[code.index("def call(") :])
    calls = re.findall(r"\b(triton)_\w+\.run\(|\b(?:extern_kernels|torch\.ops\.\w+|aten)\.(\w+)[\w.]*\(", body)
    kernels = code.split("@triton.jit")[1:]
    return {
        "calls": [generated or name for generated, name in calls],
        "gathering kernels": sum(bool(re.search(r"tl\.load\(\w+ \+ \([^)]*\btmp\d", each)) for each in kernels),
    }


def assert_kernels_move_the_rows(summaries, *, in_forward):
    """Of a forward and its one backward. Only a packed forward lists its rows, and it does so before its work."""
    forward, backward = summaries
    assert (bool(forward["gathering kernels"]), bool(backward["gathering kernels"])) == (in_forward, True), summaries
    others = [[call for call in each["calls"] if not re.fullmatch(_WORK, call)] for each in summaries]
    assert others == [["find_rows", "list_rows"] if in_forward else [], []], summaries
    assert not in_forward or forward["calls"].index("list_rows") < forward["calls"].index("mm"), summaries
