"""A small transformer on padded batches, with the usual forms of attention and of pooling."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

BATCH, LENGTH, WIDTH, HEADS, WORDS = 6, 20, 16, 2, 40


def keys_of(mask):
    return mask[:, None, None].bool()


def _by_hand(q, k, v, hide):
    return hide(q @ k.mT / 4).softmax(-1) @ v


def _earlier(mask):
    return torch.ones(mask.shape[1], mask.shape[1], dtype=torch.bool, device=mask.device).tril()


def _least(mask, dtype):
    return (~keys_of(mask)).to(dtype) * torch.finfo(dtype).min


sdpa = F.scaled_dot_product_attention
ATTENTION = {
    "boolean": lambda q, k, v, m: sdpa(q, k, v, keys_of(m)),
    "added": lambda q, k, v, m: sdpa(q, k, v, _least(m, q.dtype)),
    "causal": lambda q, k, v, m: sdpa(q, k, v, is_causal=True),
    "causal and masked": lambda q, k, v, m: sdpa(q, k, v, keys_of(m) & _earlier(m)),
    "grouped": lambda q, k, v, m: sdpa(q, k[:, :1], v[:, :1], keys_of(m), enable_gqa=True),
    "filled by hand": lambda q, k, v, m: _by_hand(q, k, v, lambda s: s.masked_fill(~keys_of(m), -torch.inf)),
    "added by hand": lambda q, k, v, m: _by_hand(q, k, v, lambda s: s + _least(m, s.dtype)),
}


def masked_mean(hidden, mask):
    return ((hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)).sin().sum()


LOSSES = {
    "masked mean": masked_mean,
    "first token": lambda h, m: h[:, 0].sin().sum(),
    "last token": lambda h, m: h[torch.arange(len(m)), m.sum(1) - 1].sin().sum(),
    "tags": lambda h, m: F.cross_entropy(h.flatten(0, 1), torch.where(m.bool(), 3, -100).flatten()),
}


class Block(nn.Module):
    def __init__(self, attend, dropout=0.0, width=WIDTH):
        super().__init__()
        self.attend, self.norm = attend, nn.LayerNorm(width)
        self.qkv, self.up = nn.Linear(width, 3 * width), nn.Linear(width, 4 * width)
        self.down, self.drop = nn.Linear(4 * width, width), nn.Dropout(dropout)

    def forward(self, x, mask):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4).unbind()
        x = x + self.attend(q, k, v, mask).transpose(1, 2).flatten(2)
        return x + self.drop(self.down(self.up(x).tanh()))


class Encoder(nn.Module):
    """Without a `loss` it returns every row."""

    def __init__(self, attention="boolean", loss=masked_mean, depth=1, checkpointed=False, width=WIDTH, **keywords):
        super().__init__()
        self.embed, self.loss, self.checkpointed = nn.Embedding(WORDS, width), loss, checkpointed
        attend = ATTENTION.get(attention, attention)
        self.blocks = nn.ModuleList(Block(attend, width=width, **keywords) for _ in range(depth))

    def forward(self, ids, mask):
        x = self.embed(ids)
        for block in self.blocks:
            x = checkpoint(block, x, mask, use_reentrant=False) if self.checkpointed else block(x, mask)
        return self.loss(x, mask) if self.loss else x


def padded(length=LENGTH, shortest=1):
    """About half of it is padding, on the right."""
    lengths = torch.linspace(shortest, length, BATCH).long()[torch.randperm(BATCH)]
    mask = (torch.arange(length) < lengths[:, None]).long()
    return torch.randint(WORDS, mask.shape), mask


def unpadded(length=LENGTH):
    return padded(length, length)


def step(fn, ids, mask, loss=masked_mean):
    """`loss` is for a model that returns every row."""
    result = fn(ids, mask)
    (loss(result, mask) if result.dim() else result).backward()
    return result.detach()
