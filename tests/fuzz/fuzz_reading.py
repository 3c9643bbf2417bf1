"""Draws a loop that leaves most outputs alone, so that logits stay lazy, and reads them at any moment after all.

It has a generator of its own, so a seed's model and phases are the same with and without it.
"""

import random
from dataclasses import replace

from fuzz_backwards import BACKWARDS
from fuzz_drawing import ATTEMPTS, STEADY_STEPS, has_oracle, some
from fuzz_habits import watching
from fuzz_hooks import WATCHERS
from fuzz_models import Model
from fuzz_programs import MOMENTS, Hook, Phase, Read, Write
from fuzz_writes import WRITES
from support.reads import READS


def with_reads(program):
    rng = random.Random(f"reads {program.seed}")
    if rng.random() < (0.1 if program.architecture.ending else 0.5):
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
    if program.architecture.ending:
        phases = LogitsDrawer(rng, program).phases(phases)
    return replace(program, phases=tuple(phases), reads_late=True)


class LogitsDrawer:
    """Draws what a loop does with its output `logits`."""

    def __init__(self, rng, program):
        self.rng, self.program, architecture = rng, program, program.architecture
        self.logits, head = architecture.outputs.index("logits"), f"layer{len(architecture.nodes) - 1}."
        hidden = architecture.nodes[-1].argument
        self.weights = [name for name in Model(architecture).tensors() if name.startswith(head)] or ["tied"]
        self.states = ["batch0", *(f"output{n}" for n, code in enumerate(architecture.outputs) if code == hidden)]
        self.has_history = not any("detach" in line for line in architecture.ending)

    def phases(self, phases):
        """The first step, whose logits no earlier read can have made plain, changes all that they come from."""
        rng, steady = self.rng, next(phase for phase in phases if phase.steps >= STEADY_STEPS[0])
        kinds = [self.changed, self.changed, self.read_in_a_row, self.evaluated, self.joined]
        examples = [steady, *phases]
        for kind in rng.sample(kinds + [self.watched] * 2 * self.has_history, 4):
            for _ in range(ATTEMPTS):
                if has_oracle(self.program, phase := kind(replace(rng.choice(examples), steps=1, reads=()))):
                    phases.insert(rng.choice([0, rng.randint(0, len(phases))]), phase)
                    break
        update = Write(rng.choice(list(WRITES)), (*self.weights, *self.states))
        return [replace(steady, steps=1, update=update, reads=self.read(MOMENTS[3:])), *phases]

    def write(self, names):
        return Write(self.rng.choice(list(WRITES)), some(self.rng, names))

    def read(self, moments):
        return (Read(self.rng.choice(list(READS)), (self.logits,), self.rng.choice(moments)),)

    def changed(self, phase):
        """Eager's backward mostly reads what the logits come from, so most writes have to come after it."""
        write = self.write(self.weights + self.states)
        if self.rng.random() < 0.5:
            return replace(phase, write=write, reads=self.read(MOMENTS[1:]))
        return replace(phase, update=write, reads=self.read(MOMENTS[3:]))

    def read_in_a_row(self, phase):
        return replace(phase, steps=self.rng.randint(4, 7), reads=self.read(MOMENTS))

    def evaluated(self, phase):
        forward = self.rng.choice(["no_grad", "no_grad", "inference_mode", "direct"])
        write = self.write(self.weights + (self.states[:1] if forward == "inference_mode" else self.states))
        steps, reads = self.rng.choice([1, 2, 5]), self.read(MOMENTS)
        phase = Phase(steps, phase.rows, phase.used, backward="skipped", write=write, forward=forward, reads=reads)
        return replace(phase, frozen=forward == "direct")

    def joined(self, phase):
        if BACKWARDS[phase.backward].independent_outputs:
            phase = replace(phase, backward="plain")
        return replace(phase, used=tuple(tuple(sorted({*used, self.logits})) for used in phase.used))

    def watched(self, phase):
        rng, outputs = self.rng, self.program.architecture.outputs
        if "loss" in outputs and not BACKWARDS[phase.backward].independent_outputs:
            phase = replace(phase, used=(tuple(sorted({*phase.used[0], outputs.index("loss")})),))
        phase = rng.choice([self.joined, self.changed, replace, replace])(phase)
        hows = rng.sample(list(WATCHERS), rng.choice([1, 1, 2]))
        return watching(rng, phase, tuple(Hook(how, (f"output{self.logits}",)) for how in hows))
