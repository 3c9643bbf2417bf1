"""BERT and Llama as an expert would rewrite them to spend nothing on padding, on the unedited model's own weights.

Row-wise work runs on the live rows alone, packed into one matrix. Attention gets them back in their padded places.
The padding must be on the right, and dropout must be off.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch._dynamo
import torch.nn.functional as F
from torch import Tensor

from models.heads.hand_tuned import IGNORED, ChunkedHead
from models.task import Compile, Task

Forward = Callable[..., Tensor]
CPU_CHUNK_ROWS = 256


@dataclass(frozen=True)
class Packing:
    """Where each packed row belongs in a padded batch."""

    places: Tensor
    """Indices into the flattened batch, in increasing order."""
    batch: int
    length: int

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self.places)

    def pad(self, rows: Tensor) -> Tensor:
        """The other rows are zeros."""
        padded = rows.new_zeros(self.batch * self.length, *rows.shape[1:]).index_copy(0, self.places, rows)
        return padded.unflatten(0, (self.batch, self.length))

    def positions(self) -> Tensor:
        return self.places % self.length


def places_of(is_live: Tensor) -> Tensor:
    """This waits for a GPU, so it stays outside the compiled code and comes before the model's kernels are queued."""
    places = is_live.flatten().nonzero().flatten()
    torch._dynamo.maybe_mark_dynamic(places, 0)
    return places


def with_any_length(padded: Tensor) -> Tensor:
    """The first length would otherwise be compiled for by itself."""
    view = padded.view_as(padded)
    torch._dynamo.maybe_mark_dynamic(view, 1)
    return view


def _attend(query: Tensor, key: Tensor, value: Tensor, queries: Packing, keys: Packing, **options: Any) -> Tensor:
    """The three tensors are `[rows, heads, head size]`, and the result is `[rows of query, width]`."""
    query, key, value = (each.transpose(1, 2) for each in (queries.pad(query), keys.pad(key), keys.pad(value)))
    attended = F.scaled_dot_product_attention(query, key, value, **options)
    return queries.pack(attended.transpose(1, 2)).flatten(1)


def _bert_layer(layer: Any, wanted: Tensor, queries: Packing, rows: Tensor, keys: Packing, mask: Tensor) -> Tensor:
    """The layer's output for the rows in `wanted`, which attend to all of `rows`."""
    attention = layer.attention.self
    projected = (attention.query(wanted), attention.key(rows), attention.value(rows))
    query, key, value = (each.unflatten(1, (attention.num_attention_heads, -1)) for each in projected)
    attended = _attend(query, key, value, queries, keys, attn_mask=mask[:, None, None].bool())
    return layer.feed_forward_chunk(layer.attention.output(attended, wanted))


def _bert_rows(bert: Any, layers: Any, ids: Tensor, mask: Tensor, live: Packing) -> Tensor:
    rows = bert.embeddings(input_ids=live.pack(ids)[None], position_ids=live.positions()[None]).squeeze(0)
    for layer in layers:
        rows = _bert_layer(layer, rows, live, rows, live, mask)
    return rows


def _hidden_states(bert: Any, ids: Tensor, mask: Tensor, places: Tensor) -> Tensor:
    live = Packing(places, *ids.shape)
    return live.pad(_bert_rows(bert, bert.encoder.layer, ids, mask, live))


def _classification_loss(model: Any, ids: Tensor, mask: Tensor, places: Tensor, labels: Tensor) -> Tensor:
    bert, live = model.bert, Packing(places, *ids.shape)
    *layers, last = bert.encoder.layer
    rows = _bert_rows(bert, layers, ids, mask, live)
    lengths = mask.sum(1)
    first_tokens = rows.index_select(0, lengths.cumsum(0) - lengths)
    one_each = Packing(torch.arange(len(ids), device=ids.device), len(ids), 1)
    first_tokens = _bert_layer(last, first_tokens, one_each, rows, live, mask)
    return F.cross_entropy(model.classifier(bert.pooler(first_tokens[:, None])), labels)


def embeddings(task: Task, compile: Compile) -> Forward:
    """The last hidden state of a `BertModel`, with zeros for the padding."""
    compiled = compile(_hidden_states)

    def forward(input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return compiled(task.model, *map(with_any_length, (input_ids, attention_mask)), places_of(attention_mask))

    return forward


def classification(task: Task, compile: Compile) -> Forward:
    """The loss of a `BertForSequenceClassification`, whose last layer runs only the first token of each text."""
    compiled = compile(_classification_loss)

    def forward(input_ids: Tensor, attention_mask: Tensor, labels: Tensor) -> Tensor:
        ids, mask = map(with_any_length, (input_ids, attention_mask))
        return compiled(task.model, ids, mask, places_of(mask), labels)

    return forward


def _rotate(heads: Tensor, rotary: tuple[Tensor, Tensor], packing: Packing) -> Tensor:
    cos, sin = (table.index_select(0, packing.positions())[:, None] for table in rotary)
    first, second = heads.chunk(2, -1)
    return heads * cos + torch.cat((-second, first), -1) * sin


def _llama_layer(
    layer: Any, rows: Tensor, live: Packing, rotary: tuple[Tensor, Tensor], chosen: Tensor | None = None
) -> Tensor:
    """The layer's output for the rows whose indices are `chosen`, or for all of them."""

    def wanted(tensor: Tensor) -> Tensor:
        return tensor if chosen is None else tensor.index_select(0, chosen)

    attention, normed = layer.self_attn, layer.input_layernorm(rows)
    queries = Packing(wanted(live.places), live.batch, live.length)
    projected = (attention.q_proj(wanted(normed)), attention.k_proj(normed), attention.v_proj(normed))
    query, key, value = (each.unflatten(1, (-1, attention.head_dim)) for each in projected)
    query, key = _rotate(query, rotary, queries), _rotate(key, rotary, live)
    # The padding comes after every live query, so the causal mask alone hides it.
    attended = _attend(query, key, value, queries, live, is_causal=True, enable_gqa=attention.num_key_value_groups > 1)
    rows = wanted(rows) + attention.o_proj(attended)
    return rows + layer.mlp(layer.post_attention_layernorm(rows))


def labelled_states(llama: Any, ids: Tensor, places: Tensor, labelled: Tensor) -> Tensor:
    """`labelled` has the indices, among the packed rows, of those that predict a label."""
    live = Packing(places, *ids.shape)
    rows = llama.embed_tokens(live.pack(ids))
    rotary = llama.rotary_emb(rows, torch.arange(live.length, device=ids.device)[None])
    rotary = tuple(table.squeeze(0) for table in rotary)
    *layers, last = llama.layers
    for layer in layers:
        rows = _llama_layer(layer, rows, live, rotary)
    return llama.norm(_llama_layer(last, rows, live, rotary, labelled))


def instruction_tuning(task: Task, compile: Compile) -> Forward:
    """The loss of a `LlamaForCausalLM`. Its last layer runs only the labelled rows, and its head goes by chunks."""
    model: Any = task.model
    size = CPU_CHUNK_ROWS if model.device.type == "cpu" else None
    compiled, head = compile(labelled_states), ChunkedHead(model.lm_head, 1 / task.micro_batches, compile, size)

    def forward(input_ids: Tensor, attention_mask: Tensor, labels: Tensor) -> Tensor:
        places = places_of(attention_mask)
        targets = F.pad(labels[:, 1:], (0, 1), value=IGNORED).flatten()[places]
        labelled = places_of(targets != IGNORED)
        states = compiled(model.base_model, with_any_length(input_ids), places, labelled)
        return head(states, targets[labelled], torch.arange(len(labelled), device=labelled.device))

    return forward
