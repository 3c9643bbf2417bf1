"""The parts of token models. To add one, add an entry to a table.

A part takes its tensors, states of the shape (batch, length, width), and a mask of ones and zeros of the shape (batch,
length). All but the poolings return new states of that shape. The width is a multiple of eight.
"""

import torch
import torch.nn.functional as F
from torch import nn


def matrix(rows, columns):
    return nn.Parameter(torch.randn(rows, columns) / columns**0.5)


MEMBERS = {
    "weight": lambda width: matrix(width, width),
    "other": lambda width: matrix(width, width),
    "qkv": lambda width: matrix(3 * width, width),
    "down": lambda width: matrix(2, width),
    "up": lambda width: matrix(width, 2),
    "over_time": lambda width: matrix(48, 48),
    "places": lambda width: matrix(48, width),
    "bias": lambda width: nn.Parameter(torch.randn(width) / 2),
    "gain": lambda width: nn.Parameter(torch.rand(width) + 0.5),
    "convolution": lambda width: nn.Conv1d(width, width, 3, padding=1, groups=width),
    "heads": lambda width: nn.MultiheadAttention(width, 2),
    "encoder": lambda width: nn.TransformerEncoderLayer(width, 2, width, 0.0, "gelu", batch_first=True),
}


def kept(mask):
    return mask[..., None].bool()


def keys(mask):
    return mask[:, None, None].bool()


def steps(mask):
    return torch.arange(mask.shape[1])


def earlier(mask):
    return steps(mask)[:, None] >= steps(mask)


def or_itself(mask):
    """Every query sees some key, so that minus infinity makes no NaN."""
    return keys(mask) | (steps(mask)[:, None] == steps(mask))


def or_first(mask):
    return mask.bool() | (steps(mask) == 0)


def least(hidden, like):
    return hidden.to(like.dtype) * torch.finfo(like.dtype).min


def by_hand(hide):
    return lambda q, k, v, m: hide(q @ k.mT / 2, m).softmax(-1).to(v.dtype) @ v


sdpa = F.scaled_dot_product_attention

MASKINGS = {
    "boolean": lambda q, k, v, m: sdpa(q, k, v, keys(m)),
    "added": lambda q, k, v, m: sdpa(q, k, v, least(~keys(m), q)),
    "causal": lambda q, k, v, m: sdpa(q, k, v, is_causal=True),
    "causal_and_masked": lambda q, k, v, m: sdpa(q, k, v, keys(m) & earlier(m)),
    "causal_and_added": lambda q, k, v, m: sdpa(q, k, v, least(~(keys(m) & earlier(m)), q)),
    "windowed": lambda q, k, v, m: sdpa(q, k, v, keys(m) & ((steps(m)[:, None] - steps(m)).abs() < 2)),
    "grouped": lambda q, k, v, m: sdpa(q, k[:, :2], v[:, :2], keys(m), enable_gqa=True),
    "repeated": lambda q, k, v, m: sdpa(q, *(t[:, 2:].repeat_interleave(2, 1) for t in (k, v)), keys(m)),
    "cross": lambda q, k, v, m: sdpa(q, k[:, :, 1:], v[:, :, 1:], keys(m[:, 1:])),
    "cross_and_causal": lambda q, k, v, m: sdpa(q, k[:, :, :-1], v[:, :, :-1], is_causal=True),
    "dropped": lambda q, k, v, m: sdpa(q, k, v, keys(m), dropout_p=0.25),
    "one_head_unmasked": lambda q, k, v, m: sdpa(q, k, v, keys(m) | (torch.arange(4) == 1)[:, None, None]),
    "soft": lambda q, k, v, m: sdpa(q, k, v, (~keys(m)).to(q.dtype) * -3),
    "filled_by_hand": by_hand(lambda s, m: s.masked_fill(~or_itself(m), -torch.inf)),
    "added_by_hand": by_hand(lambda s, m: s + least(~keys(m), s)),
    "two_masks_by_hand": by_hand(lambda s, m: s.where(earlier(m), torch.finfo(s.dtype).min) + least(~keys(m), s)),
    "capped_by_hand": by_hand(lambda s, m: 5 * s.tanh() + least(~keys(m), s)),
    "soft_by_hand": by_hand(lambda s, m: s - 4 * ~keys(m)),
    "queries_by_hand": by_hand(lambda s, m: s.masked_fill(~keys(m).mT, torch.finfo(s.dtype).min)),
}
"""Each takes the queries, keys and values of four heads, and the mask."""


def attention(attend):
    def part(p, x, m):
        q, k, v = F.linear(F.rms_norm(x, x.shape[2:], eps=1e-3), p.qkv).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        return x + F.linear(attend(q, k, v, m).transpose(1, 2).flatten(2), p.weight)

    return part


def multihead(p, x, m):
    first = x.transpose(0, 1)
    return x + p.heads(first, first, first, key_padding_mask=~or_first(m))[0].transpose(0, 1)


ATTENTIONS = {f"{name}_attention": attention(attend) for name, attend in MASKINGS.items()} | {
    "multihead": multihead,
    "encoder_layer": lambda p, x, m: p.encoder(x, src_key_padding_mask=~or_first(m)),
}


class Leaks(torch.autograd.Function):
    """Its backward gives every row a gradient, even a row that gets none."""

    @staticmethod
    def forward(ctx, x):
        return x.tanh()

    @staticmethod
    def backward(ctx, tangent):
        return tangent + tangent.mean(1, keepdim=True)


def linear(p, x):
    return F.linear(x, p.weight)


def unit(x):
    return x / x.norm(dim=-1, keepdim=True)


def swapped_halves(x):
    left, right = x.chunk(2, -1)
    return torch.cat([-right, left], -1)


ROW_WISE = {
    "gated": lambda p, x, m: x + F.silu(linear(p, x)) * F.linear(x, p.other, p.bias).tanh(),
    "normed": lambda p, x, m: linear(p, F.layer_norm(x, x.shape[2:], p.gain, p.bias)),
    "lora": lambda p, x, m: F.linear(x, p.weight.detach()) + F.linear(F.linear(F.dropout(x, 0.25), p.down), p.up),
    "placed": lambda p, x, m: linear(p, x + p.places[: x.shape[1]]),
    "rotated": lambda p, x, m: x * steps(m)[:, None].cos() + swapped_halves(linear(p, x)),
    "sequence_first": lambda p, x, m: linear(p, x.transpose(0, 1).contiguous()).sin().transpose(0, 1),
    "by_columns": lambda p, x, m: (p.weight @ x.flatten(0, 1).t()).t().reshape(x.shape).tanh(),
    "by_halves": lambda p, x, m: (x.unflatten(2, (2, -1)) @ p.weight[::2, ::2]).flatten(2) + x,
    "switched": lambda p, x, m: torch.where(kept(m), linear(p, x), F.linear(x, p.other)),
    "partly_gated": lambda p, x, m: x + (linear(p, x) * kept(m)) * (F.linear(x, p.other) * kept(m.flip(1))),
    "routed": lambda p, x, m: x * (y := linear(p, x)).softmax(-1).gather(2, (m[..., None] + 1) % 2) + y,
}
SINGULAR = {
    "unit": lambda p, x, m: unit(linear(p, x)),
    "normalized": lambda p, x, m: F.normalize(linear(p, x), dim=-1),
    "logged": lambda p, x, m: linear(p, x) + x.square().mean(-1, keepdim=True).log().tanh(),
    "without_epsilon": lambda p, x, m: linear(p, x * x.square().mean(-1, keepdim=True).rsqrt()),
    "rooted": lambda p, x, m: linear(p, x) + x.abs().sum(-1, keepdim=True).sqrt() / 4,
    "unit_on_a_branch": lambda p, x, m: linear(p, x) + unit(F.linear(x, p.other).flip(1)) * kept(m.roll(1, 0)),
    "unit_of_a_neighbour": lambda p, x, m: linear(p, x) + unit(F.linear(x, p.other).roll(1, 1)) * kept(m.flip(1)),
    "softmax_over_time": lambda p, x, m: linear(p, x).masked_fill(~kept(or_first(m)), -torch.inf).softmax(1) + x,
}
"""They would make a NaN of a row of zeros, in the forward or in the backward."""


def over_time(function):
    return lambda p, x, m: function(p, linear(p, x).mT).mT


def overwritten(p, x, m):
    y = linear(p, x)
    y[:, 1::2] = x[:, :-1:2]
    return y


def scattered(p, x, m):
    index = m.cumsum(1).sub(1).clamp(min=0)[..., None].expand_as(x)
    return x + torch.zeros_like(y := linear(p, x)).scatter_add(1, index, y) / 4


def put(p, x, m):
    y = linear(p, x)
    return y.index_put((torch.arange(len(m)), m.sum(1) - 1), y[:, 0])


def by_pairs(p, x, m):
    gates = F.linear(x[:, 0], p.other) @ p.places[: x.shape[1]].t()
    return linear(p, x * gates[..., None].sigmoid())


MIXERS = {
    "batch_norm_over_time": over_time(lambda p, x: F.batch_norm(x, None, None, p.gain, training=True)),
    "convolution_over_time": over_time(lambda p, x: p.convolution(x)),
    "linear_over_time": over_time(lambda p, x: x @ p.over_time[: x.shape[2], : x.shape[2]]),
    "rolled": lambda p, x, m: x + linear(p, x).roll(-1, 1),
    "summed_so_far": lambda p, x, m: x + linear(p, x).cumsum(1) / 4,
    "flipped": lambda p, x, m: linear(p, x).flip(1),
    "centred": lambda p, x, m: x - linear(p, x).mean(1, keepdim=True),
    "below_the_peak": lambda p, x, m: x - linear(p, x).logsumexp(0) + x.detach().amax(1, keepdim=True),
    "reshaped": lambda p, x, m: linear(p, x).reshape(len(x), -1, x.shape[1]).mT,
    "regrouped": lambda p, x, m: linear(p, x).transpose(0, 1).reshape(x.shape),
    "shifted_by_a_pad": lambda p, x, m: x + F.pad(linear(p, x)[:, 1:], (0, 0, 0, 1)),
    "shifted_by_a_crop": lambda p, x, m: x + F.pad(linear(p, x), (0, 0, 1, -1), value=0.5),
    "shifted_by_a_cat": lambda p, x, m: torch.cat([x[:, -2:], linear(p, x)[:, :-2]], 1),
    "halves_swapped": lambda p, x, m: torch.cat([linear(p, x)[:, x.shape[1] // 2 :], x[:, : x.shape[1] // 2]], 1),
    "with_a_prefix": lambda p, x, m: linear(p, torch.cat([p.bias.expand(len(x), 1, -1), x], 1))[:, :-1],
    "split_in_time": lambda p, x, m: torch.cat(linear(p, x).split([1, x.shape[1] - 1], 1)[::-1], 1),
    "sorted_by_the_mask": lambda p, x, m: linear(p, x).gather(1, m.argsort(dim=1, stable=True)[..., None].expand_as(x)),
    "indexed_in_time": lambda p, x, m: x + linear(p, x)[:, -1 - steps(m) // 2],
    "overwritten": overwritten,
    "scattered": scattered,
    "put": put,
    "gated_by_pairs": by_pairs,
    "leaky_function": lambda p, x, m: Leaks.apply(linear(p, x)),
}
"""A row of the result reads other rows, so padding may reach the loss."""


def pooled_by_attention(p, x, m):
    scores = (linear(p, x).tanh() * p.gain).sum(-1)
    return (scores.masked_fill(~or_first(m), -torch.inf).softmax(1)[..., None] * x).sum(1)


def masked_max(p, x, m):
    """The positions keep equal tokens from a tie, which rounding would decide."""
    return (linear(p, x) + steps(m)[:, None].cos()).masked_fill(~kept(m), -9).amax(1)


def labels(m):
    return torch.where(or_first(m), m.cumsum(1) % 8, -100)


def next_token(p, x, m):
    logits, wanted = linear(p, x)[:, :-1].flatten(0, 1), labels(m)[:, 1:].flatten()
    return F.cross_entropy(logits, wanted, reduction="none")


POOLINGS = {
    "first_token": lambda p, x, m: linear(p, x)[:, 0],
    "final_token": lambda p, x, m: linear(p, x)[:, -1],
    "last_token": lambda p, x, m: linear(p, x)[torch.arange(len(m)), m.sum(1) - 1],
    "gathered": lambda p, x, m: linear(p, x).gather(1, m.argmax(1)[:, None, None].expand(-1, 1, x.shape[2])),
    "every_other_token": lambda p, x, m: linear(p, x)[:, -5::2],
    "masked_rows": lambda p, x, m: linear(p, x).masked_fill(~kept(m), 0),
    "masked_mean": lambda p, x, m: (linear(p, x) * m[..., None]).sum(1) / m.sum(1, keepdim=True).clamp(min=1),
    "masked_matmul": lambda p, x, m: m[:, None].to(x.dtype) @ linear(p, x),
    "masked_logsumexp": lambda p, x, m: linear(p, x).masked_fill(~kept(or_first(m)), -torch.inf).logsumexp(1),
    "masked_max": masked_max,
    "pooled_by_attention": pooled_by_attention,
    "some_samples": lambda p, x, m: pooled_by_attention(p, x, m) * m[:, -1:],
    "tagged": lambda p, x, m: F.cross_entropy(linear(p, x).flatten(0, 1), labels(m).flatten()),
    "tagged_by_channels": lambda p, x, m: F.cross_entropy(linear(p, x).mT, labels(m), label_smoothing=0.1),
    "next_token": next_token,
}
PARTS = ATTENTIONS | ROW_WISE | SINGULAR | MIXERS | POOLINGS


class _Maker:
    """Makes each member that a part asks for."""

    def __init__(self, module, width):
        self._module, self._width = module, width

    def __getattr__(self, name):
        if not hasattr(self._module, name):
            setattr(self._module, name, MEMBERS[name](self._width))
        return getattr(self._module, name)


class Part(nn.Module):
    def __init__(self, kind, width):
        super().__init__()
        self.function = PARTS[kind]
        self.function(_Maker(self, width), torch.ones(2, 4, width), torch.ones(2, 4, dtype=torch.long))

    def forward(self, x, mask):
        return self.function(self, x, mask)


def on_the_right(batch, length, shortest=1):
    return (torch.arange(length) < torch.randint(shortest, length, (batch, 1))).long()


def one_token(batch, length):
    return F.one_hot(torch.randint(batch * length, ()), batch * length).view(batch, length)


PADDINGS = {
    "right": on_the_right,
    "left": lambda batch, length: on_the_right(batch, length).flip(1),
    "holes": lambda batch, length: torch.randint(2, (batch, length)),
    "empty_sequences": lambda batch, length: on_the_right(batch, length) * (torch.arange(batch) % 2)[:, None],
    "one_token": one_token,
    "nothing_but_padding": lambda batch, length: torch.zeros(batch, length, dtype=torch.long),
    "no_padding": lambda batch, length: torch.ones(batch, length, dtype=torch.long),
}
"""Each takes the sizes of a mask."""


def draw_part(rng):
    (table,) = rng.choices([ATTENTIONS, ROW_WISE, SINGULAR, MIXERS], [4, 2, 2, 3])
    return rng.choice(list(table))
