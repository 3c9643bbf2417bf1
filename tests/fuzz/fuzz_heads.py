"""Turns an output into the cross-entropy of a linear layer.

It has a generator of its own, so the seeds that get no head draw the same programs with and without it.
"""

import contextlib
import random
import re
from dataclasses import replace
from unittest import mock

from fuzz_head_losses import HEAD_LOSSES
from fuzz_models import Node


def with_a_head(seed, architecture, towers):
    """Three programs in ten get one. Most of those return its logits too."""
    rng = random.Random(f"heads {seed}")
    if rng.random() >= 0.3:
        return architecture
    outputs, place = list(architecture.outputs), rng.choice([output for tower in towers for output in tower])
    hidden, logits = re.match(r"h\d+", outputs[place])[0], f"h{len(architecture.nodes)}"
    outputs[place] = f"{rng.choice(list(HEAD_LOSSES))}({logits})"
    outputs += [logits] * (rng.random() < 0.7)
    node = Node(rng.choice(["linear", "tied_logits"]), hidden)
    return replace(architecture, nodes=(*architecture.nodes, node), outputs=tuple(outputs))


@contextlib.contextmanager
def any_head_by_chunks(seed):
    """Few programs accumulate over few rows, so with an odd seed every trunk holds the gradient of its logits."""
    free = dict.fromkeys(["LEAST_CLASSES", "CLASSES_PER_FEATURE", "LEAST_LOGITS", "ROWS_PER_FEATURE"], 0)
    holding = mock.patch("lazybwd.deferral.forms.Forms._holding_logits", lambda _, heads, __: heads)
    with mock.patch.multiple("lazybwd.planning.worth", **free), holding if seed % 2 else contextlib.nullcontext():
        yield
