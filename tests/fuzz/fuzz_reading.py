"""Draws a loop that leaves most outputs alone, so that they are deferred, and reads them at any moment after all.

It has a generator of its own, so a seed's model and phases are the same with and without it.
"""

import random
from dataclasses import replace

from fuzz_drawing import STEADY_STEPS, some
from fuzz_programs import MOMENTS, Read
from support.reads import READS


def with_reads(program):
    rng = random.Random(f"reads {program.seed}")
    if rng.random() < 0.5:
        return program
    outputs = range(len(program.architecture.outputs))

    def reads(phase):
        is_steady = phase.steps >= STEADY_STEPS[0]
        count = rng.choice([0, 1] if is_steady else [0, 1, 1, 2])
        period = rng.choice([1, 4, 8, 8, 8]) if is_steady else 1
        return tuple(
            Read(rng.choice(list(READS)), some(rng, outputs), rng.choice(MOMENTS), period) for _ in range(count)
        )

    phases = [replace(phase, reads=reads(phase)) for phase in program.phases]
    return replace(program, phases=tuple(phases), copied_weights=rng.choice([0, 0, 2**30]))
