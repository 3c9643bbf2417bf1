"""Draws a loop that leaves most outputs alone, so that they are deferred, and reads them at any moment after all.

It has a generator of its own, so a seed's model and phases are the same with and without it.
"""

import random
from dataclasses import replace

from fuzz_drawing import ATTEMPTS, STEADY_STEPS, has_oracle, some
from fuzz_models import Model
from fuzz_programs import MOMENTS, Read, Write
from fuzz_writes import WRITES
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
    copied_weights = rng.choice([0, 0, 2**30])
    steady = next(index for index, phase in enumerate(phases) if phase.steps >= STEADY_STEPS[0])
    phases[steady + 1 : steady + 1] = write_and_read(rng, program, phases[steady])
    return replace(program, phases=tuple(phases), copied_weights=copied_weights)


def write_and_read(rng, program, steady):
    """One more step like the steady ones, which changes a weight and then reads every output. Few others do both."""
    tensors = Model(program.architecture).tensors()
    weights = [name for name, tensor in tensors.items() if name.startswith("layer") and tensor.dim() > 1]
    read = Read(rng.choice(list(READS)), tuple(range(len(program.architecture.outputs))), rng.choice(MOMENTS[1:]))
    for name in rng.sample(weights, min(ATTEMPTS, len(weights))):
        phase = replace(steady, steps=1, write=Write(rng.choice(list(WRITES)), (name,)), reads=(read,))
        if has_oracle(program, phase):
            return [phase]
    return []
