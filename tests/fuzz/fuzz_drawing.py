"""Draws a program from a seed."""

import random
import re
from dataclasses import replace

from fuzz_backwards import BACKWARDS, LOSSES
from fuzz_batches import BATCHES
from fuzz_comparison import EXACT, difference
from fuzz_forwards import FORWARDS
from fuzz_heads import with_heads, with_logits, with_users_operators
from fuzz_layers import LAYERS
from fuzz_models import Architecture, Model, Node
from fuzz_programs import Phase, Program, Write
from fuzz_training import train
from fuzz_writes import WRITES

SHAPES = [(24, 16), (320, 16), (128, 48), (128, 48), (96, 80), (96, 80), (160, 32), (512, 72), (48, 192)]
"""Rows and width. In float64, they put batches, weights and tables on each side of 32 KiB and of 256 KiB."""
OUTPUT_FORMS = ["{}", "{}", "{}", "{}.t()", "{}[:, ::2]", "{}.square().mean()"]
EXTRA_OUTPUT_FORMS = ["{}", "{}.t()", "{}[1:]", "{}.detach()"]
STEADY_STEPS = (9, 12)
ATTEMPTS = 6
"""How often a phase or a write is drawn again, while eager has no gradient to compare with."""


def draw(seed, heads=False):
    rng = random.Random(seed)
    (rows, width), forward = rng.choice(SHAPES), by_share(rng, FORWARDS)
    architecture, towers = draw_architecture(rng, width, FORWARDS[forward].runs_twice)
    if heads:
        architecture = with_heads(seed, with_users_operators(seed, architecture), towers)
        architecture = with_logits(seed, architecture, towers)
    program = Program(
        seed,
        architecture,
        phases=(),
        forward=forward,
        autocast=rng.random() < 0.12,
        dynamic=rng.choices([False, None, True], [16, 3, 1])[0],
        memory_budget=rng.choice([0.0, 0.5]) if rng.random() < 0.08 else 1.0,
        max_variants=rng.choice([2, 8, 8]),
    )
    return replace(program, phases=PhaseDrawer(rng, program, towers, rows).phases())


def by_share(rng, table):
    return rng.choices(list(table), [kind.share for kind in table.values()])[0]


def some(rng, items):
    """At least one of them, in order."""
    return tuple(items[index] for index in sorted(rng.sample(range(len(items)), rng.randint(1, len(items)))))


def draw_architecture(rng, width, runs_twice):
    """Also returns the towers, which are lists of outputs. Outputs of different towers share no work."""
    nodes, outputs, towers = [], [], []

    def kind_from(table, repeatable):
        return rng.choice([name for name, kind in table.items() if kind.repeatable or not repeatable])

    def chain(value, length):
        for _ in range(length):
            inside = rng.random() < 0.1
            breaks = bool(nodes) and rng.random() < 0.05
            nodes.append(Node(kind_from(LAYERS, runs_twice or inside), value, inside, breaks))
            value = f"h{len(nodes) - 1}"
        return value

    def add_output(code, tower):
        tower.append(len(outputs))
        outputs.append(code)

    batches = tuple(kind_from(BATCHES, runs_twice) for _ in range(rng.choice([1, 1, 2])))
    for index in range(len(batches)):
        trunk, shared = chain(f"x{index}", rng.randint(0, 1 if index else 2)), []
        towers.append(shared)
        for head in range(1 if index else rng.randint(3 - len(batches), 4 - len(batches))):
            detached = head > 0 and rng.random() < 0.25
            if detached:
                towers.append([])
            value = chain(f"{trunk}.detach()" if detached else trunk, rng.choice([1, 1, 2]))
            add_output(rng.choice(OUTPUT_FORMS).format(value), towers[-1] if detached else shared)
        if rng.random() < 0.3:
            # This output may feed other outputs, or alias one of them or a batch. It is never the only one in a loss.
            outputs.append(rng.choice(EXTRA_OUTPUT_FORMS).format(rng.choice([trunk, value])))
    return Architecture(width, batches, tuple(nodes), tuple(outputs)), towers


class PhaseDrawer:
    def __init__(self, rng, program, towers, rows):
        self.rng, self.program, self.towers, self.rows = rng, program, towers, rows
        architecture, self.varies = program.architecture, program.dynamic is not False
        self.outputs = range(len(architecture.outputs))
        self.heads = sorted(output for tower in towers for output in tower)
        tensors = Model(architecture).tensors()
        batches = [f"batch{index}" for index in range(len(architecture.batches))]
        self.leaves = [name for name, tensor in tensors.items() if tensor.requires_grad]
        self.leaves += [name for name, kind in zip(batches, architecture.batches) if kind == "leaf"]
        self.families = {}
        """What a write may change, by its role: every bias, say, or every batch."""
        for name in [*tensors, *batches, *(f"output{index}" for index in self.outputs)]:
            self.families.setdefault(re.sub(r".*\.|\d", "", name), []).append(name)
        del self.families["stem"]
        if not any(node.kind.startswith("tied") for node in architecture.nodes):
            del self.families["tied"]

    def phases(self):
        phases = self.steady_then_changes()
        if self.rng.random() < 0.2:
            phases += self.steady_then_changes()
        if self.varies:  # A second size at the start makes the steady phase run in a region with dynamic shapes.
            phases.insert(0, replace(phases[0], steps=1, rows=self.rows + 8))
        return tuple(phases)

    def steady_then_changes(self):
        rng = self.rng
        # A steady phase mostly leaves outputs unused, since that is what a later plan is for.
        used = rng.sample(self.heads, rng.randint(1, len(self.heads) - (rng.random() < 0.9)))
        steady = self.phase(rng.randint(*STEADY_STEPS), [used], "plain" if rng.random() < 0.4 else None)
        phases = [self.with_write(steady, chance=0.35)]
        for _ in range(rng.randint(1, 3)):
            if rng.random() < 0.15:  # Only the write is new.
                phases.append(self.with_write(replace(steady, steps=1), chance=1))
            else:
                phases.append(self.with_write(self.phase(rng.choice([1, 1, 2]), [self.subset()]), chance=0.75))
        if rng.random() < 0.12:
            phases.append(self.with_write(self.phase(6, [self.subset() for _ in range(6)], "plain"), chance=0.3))
        return phases

    def subset(self):
        return {self.rng.choice(self.heads), *some(self.rng, self.outputs)}

    def phase(self, steps, subsets, backward=None):
        rng = self.rng
        kinds = {name: kind for name, kind in BACKWARDS.items() if len(self.towers) > 1 or not kind.independent_outputs}
        for _ in range(ATTEMPTS):
            name, used = backward or by_share(rng, kinds), subsets
            if BACKWARDS[name].independent_outputs:
                used = [[rng.choice(tower) for tower in self.towers]]
            rows, used = self.rows - 4 * rng.randrange(3) * self.varies, tuple(tuple(sorted(each)) for each in used)
            phase = Phase(steps, rows, used, rng.choice(list(LOSSES)), name, some(rng, self.leaves))
            if has_oracle(self.program, phase):
                break
        return phase

    def with_write(self, phase, chance):
        rng = self.rng
        for _ in range(ATTEMPTS if rng.random() < chance else 0):
            (names,) = rng.choices(list(self.families.values()), [1 + (name == "batch") for name in self.families])
            written = replace(phase, write=Write(rng.choice(list(WRITES)), some(rng, names)))
            if has_oracle(self.program, written):
                return written
        return phase


def has_oracle(program, phase):
    """Whether eager runs the phase, and gives the gradients that it would give without its writes."""
    program = replace(program, phases=(replace(phase, steps=len(phase.used)),))
    early = train(program)
    late = train(program, eager=early, postponed=phase.written) if phase.written else early
    return not any(a.error or b.error or difference(a.gradients, b.gradients, EXACT) for a, b in zip(early, late))
