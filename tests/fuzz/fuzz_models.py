"""A model as a plain value, its forward as source code, and the module built from both."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from fuzz_batches import BATCHES, MASKS
from fuzz_head_losses import HEAD_LOSSES, USERS_LOSSES, labels_for
from fuzz_layers import USERS_LAYERS, Layer
from fuzz_sequences import PARTS, POOLINGS, Part
from torch import nn
from torch.utils.checkpoint import checkpoint


@dataclass(frozen=True)
class Node:
    """The Nth node is the layer `self.layerN`, and its result is `hN`."""

    kind: str
    argument: str
    """Code, such as `x0` for the first batch or `h1.detach()`."""
    checkpointed: bool = False
    after_graph_break: bool = False


@dataclass(frozen=True)
class Architecture:
    width: int
    batches: tuple[str, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
    """Code, such as `h2.t()`."""
    heads: tuple[tuple[str, int], ...] = ()
    """The loss of each head, and the N of the `labelsN` that it takes."""
    ending: tuple[str, ...] = ()
    """Lines after the last node. They make the output `logits`, and perhaps the output `loss`."""
    masked_outside: tuple[int, ...] = ()
    """The outputs whose padding the loop leaves out of its loss."""

    @property
    def has_a_mask(self):
        return self.batches[-1] in MASKS

    @property
    def shares_labels(self):
        return len({labels for _, labels in self.heads}) < len(self.heads)

    @property
    def has_users_operators(self):
        kinds = [*(node.kind for node in self.nodes), *(loss for loss, _ in self.heads)]
        return any(kind in USERS_LAYERS or kind in USERS_LOSSES for kind in kinds)

    def source(self):
        """Straight-line code, because Dynamo gives up on a whole function when its graph breaks inside a loop."""
        arguments = [f"batch{index}" for index in range(len(self.batches))]
        lines = [f"def forward(self, {', '.join(arguments)}):"]
        for index, kind in enumerate(self.batches):
            lines.append(f"x{index} = {(BATCHES | MASKS)[kind].entry.format(x=arguments[index])}  # {kind}")
        lines += [f"labels{index} = labels_for(x0, {index})" for index in sorted({each for _, each in self.heads})]
        for index, node in enumerate(self.nodes):
            if node.after_graph_break:
                lines.append("torch._dynamo.graph_break()")
            call = "checkpoint({}, {}, use_reentrant=False)" if node.checkpointed else "{}({})"
            argument = f"{node.argument}, x1" if node.kind in PARTS else node.argument
            lines.append(f"h{index} = {call.format(f'self.layer{index}', argument)}  # {node.kind}")
        return "\n    ".join([*lines, *self.ending, f"return [{', '.join(self.outputs)}]"])


class PartOnRows(Part):
    """It takes a matrix, as the other layers do, and returns one unless it is a pooling."""

    def __init__(self, kind, width):
        super().__init__(kind, width)
        self.pools = kind in POOLINGS

    def forward(self, x, mask):
        result = super().forward(x.unflatten(0, (len(mask), -1)), mask)
        return result if self.pools else result.flatten(0, 1).clone()


class Model(nn.Module):
    def __init__(self, architecture):
        super().__init__()
        self.width = width = architecture.width
        self.tied = nn.Parameter(torch.randn(width, width) / width**0.5)
        self.stem = nn.Parameter(torch.rand(width) + 0.5)  # It is used outside the region, by computed batches.
        for index, node in enumerate(architecture.nodes):
            layer = PartOnRows(node.kind, width) if node.kind in PARTS else Layer(node.kind, index, width, self.tied)
            self.add_module(f"layer{index}", layer)
        namespace = {"__name__": __name__, "torch": torch, "F": F, "checkpoint": checkpoint, "labels_for": labels_for}
        namespace |= HEAD_LOSSES | USERS_LOSSES
        exec(architecture.source(), namespace)
        self.forward = namespace["forward"].__get__(self)

    def tensors(self):
        return dict(self.named_parameters()) | dict(self.named_buffers())
