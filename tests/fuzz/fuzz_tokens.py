"""Draws token models: padded batches, attention with masks, operators that mix rows, and poolings.

They have seeds of their own, and the phases and habits of any other program.
"""

import random
from dataclasses import replace

from fuzz_drawing import PhaseDrawer, by_share
from fuzz_forwards import FORWARDS
from fuzz_layers import LAYERS
from fuzz_models import Architecture, Node
from fuzz_programs import Program
from fuzz_sequences import ATTENTIONS, PADDINGS, POOLINGS, draw_part

FIRST_TOKEN_SEED = 1_000_000
SHAPES = [(32, 16), (64, 16), (96, 8), (128, 48)]
"""Rows and width. The rows are those of four sequences."""
BATCHES = ["temporary", "refilled", "tokens", "tokens", "leaf", "computed"]
WITH_PADDING = ("every_other_token", "masked_rows", "next_token")
"""These poolings return rows of padding, for which `skip_padding` refuses a gradient."""


def draw_tokens(seed):
    rng = random.Random(seed)
    (rows, width), forward, skip_padding = rng.choice(SHAPES), by_share(rng, FORWARDS), rng.random() < 0.15
    architecture = draw_architecture(rng, width, FORWARDS[forward].runs_twice, skip_padding)
    program = Program(
        seed,
        architecture,
        phases=(),
        forward=forward,
        autocast=rng.random() < 0.15,
        dynamic=rng.choices([False, None, True], [16, 2, 1])[0],
        memory_budget=rng.choice([0.0, 0.5]) if rng.random() < 0.08 else 1.0,
        max_variants=rng.choice([2, 8, 8]),
        skip_padding=skip_padding,
    )
    usual = rng.choice(["right", "right", "left", "holes", "empty_sequences", "no_padding"])
    phases = PhaseDrawer(rng, program, [list(range(len(architecture.outputs)))], rows).phases()
    paddings = [
        usual if index == 0 or rng.random() < 0.4 else rng.choice(list(PADDINGS)) for index in range(len(phases))
    ]
    return replace(program, phases=tuple(replace(phase, padding=each) for phase, each in zip(phases, paddings)))


def draw_architecture(rng, width, runs_twice, skip_padding):
    nodes, outputs, masked = [], [], []

    def add(kind, value):
        inside = rng.random() < 0.12 and (kind not in LAYERS or LAYERS[kind].repeatable)
        # With `skip_padding`, a graph break would give the next region zeros for padding that may reach the loss.
        nodes.append(Node(kind, value, inside, bool(nodes) and not skip_padding and rng.random() < 0.06))
        return f"h{len(nodes) - 1}"

    layers, value = [name for name, kind in LAYERS.items() if kind.repeatable or not runs_twice], "x0"
    for index in range(rng.randint(1, 3)):
        kind = rng.choice(layers) if rng.random() < 0.3 else draw_part(rng)
        value = add(rng.choice(list(ATTENTIONS)) if skip_padding and not index else kind, value)
    for index in range(rng.choice([2, 2, 3])):
        if index == 0 and (skip_padding or rng.random() < 0.35):
            masked.append(index)
            outputs.append(add(rng.choice(["linear", "gated"]), value))
        else:
            poolings = [name for name in POOLINGS if not (skip_padding and name in WITH_PADDING)]
            outputs.append(add(rng.choice(poolings), value))
    batches = rng.choice(BATCHES), rng.choice(["mask", "mask", "refilled_mask"])
    return Architecture(width, batches, tuple(nodes), tuple(outputs), masked_outside=tuple(masked))
