"""Draws a program's habits: what it does to `.grad`, its hooks, and its watchers of outputs.

They have a generator of their own, so a seed's model and phases are the same with and without them.
"""

import itertools
import random
import re
from dataclasses import replace

from fuzz_backwards import BACKWARDS
from fuzz_drawing import ATTEMPTS, STEADY_STEPS, by_share, has_oracle, some
from fuzz_grads import GRADS
from fuzz_hooks import HOOKS, WATCHERS
from fuzz_models import Model
from fuzz_programs import Hook, Treatment

THRESHOLDS = [None, 1, 1, 1, 1, 4096]
"""The last lies between a bias and a weight."""


def with_habits(program):
    rng = random.Random(f"habits {program.seed}")
    if rng.random() < 0.3:
        return program
    habits = rng.sample(["grads", "hooks", "watches"], rng.choice([1, 1, 2, 2, 3]))
    feeding = ()
    if "watches" in habits and not program.skip_padding:  # It would change the outputs that are added for watchers.
        architecture, feeding = with_feeding_outputs(rng, program.architecture)
        program = replace(program, architecture=architecture)
    program = replace(program, threshold=rng.choice(THRESHOLDS))
    return replace(program, phases=HabitDrawer(rng, program, habits, feeding).phases())


def with_feeding_outputs(rng, architecture):
    """Also returns the numbers of the outputs that feed another, and share memory with none.

    None of them is an input of a later region, whose hooks would be called even if that region gave it no gradient.
    """
    outputs, values = list(architecture.outputs), []
    for index in range(len(architecture.nodes)):
        value, later = f"h{index}", architecture.nodes[index + 1 :]
        beyond = list(itertools.dropwhile(lambda node: not node.after_graph_break, later))
        forms = [code.removeprefix(value) for code in outputs if re.match(rf"{value}\b", code)]
        aliases = [form for form in forms if form != ".square().mean()"]
        feeds = forms != aliases or any(node.argument == value for node in architecture.nodes)
        feeds = feeds or any(code.endswith(f"({value})") for code in outputs)
        crosses = beyond and (forms != aliases or any(node.argument == value for node in beyond))
        if feeds and aliases in ([], [""]) and not crosses:
            values.append(value)
    values = some(rng, values)[:2] if values else ()
    outputs += [value for value in values if value not in outputs]
    return replace(architecture, outputs=tuple(outputs)), tuple(map(outputs.index, values))


class HabitDrawer:
    def __init__(self, rng, program, habits, feeding):
        self.rng, self.program, self.feeding = rng, program, feeding
        self.parameters = tuple(dict(Model(program.architecture).named_parameters()))
        self.overlaps = rng.random() < (0.2 if "hooks" in habits else 1)
        """A shared `.grad` outlasts its phase, so a program has either those or hooks that read `.grad`."""
        self.changes = [self.other_treatment] * ("grads" in habits) + [self.other_hooks] * ("hooks" in habits)
        self.changes += [self.other_watches] * bool(feeding)

    def phases(self):
        """A phase has the habits of the one before, but for those that it changes."""
        phases = []
        for phase in self.program.phases:
            before = phases[-1] if phases else phase
            for attempt in range(ATTEMPTS):
                drawn = replace(phase, treatment=before.treatment, hooks=before.hooks, forward=before.forward)
                drawn = watching(self.rng, drawn, before.watches)
                for change in self.changes:
                    if self.rng.random() < self.chance_of_a_change(phase, phases, attempt):
                        drawn = change(drawn)
                if self.is_promised(drawn) and has_oracle(self.program, drawn):
                    break
            else:
                drawn = phase
            phases.append(drawn)
        return tuple(phases)

    def chance_of_a_change(self, phase, earlier, attempt):
        if not earlier:
            return 0.75
        return 0.15 if phase.steps >= STEADY_STEPS[0] and not attempt else 0.6

    def is_promised(self, phase):
        """A second derivative would read a tangent after its change."""
        return not (BACKWARDS[phase.backward].second_order and phase.tangent)

    def all_or_some(self):
        return self.parameters if self.rng.random() < 0.6 else some(self.rng, self.parameters)

    def other_treatment(self, phase):
        rng = self.rng
        how = by_share(rng, {name: kind for name, kind in GRADS.items() if self.overlaps or not kind.overlaps})
        targets, period = self.all_or_some(), rng.randint(1, 4)
        if GRADS[how].as_tangent:  # Over several steps it would feed on itself, and overflow.
            targets, period = tuple(rng.sample(targets, len(targets))), 1
        if rng.random() < 0.5:  # Many kinds of backward never add to `.grad`.
            with_a_graph = phase.steps < STEADY_STEPS[0] and rng.random() < 0.3
            phase = replace(phase, backward="accumulated_with_a_graph" if with_a_graph else "plain")
        return replace(phase, treatment=Treatment(how, targets, period, late=rng.random() < 0.3))

    def other_hooks(self, phase):
        rng = self.rng
        if self.program.forward != "checkpointed" and rng.random() < 0.25:
            phase = replace(phase, forward="direct" if phase.forward == "fetched" else "fetched")
            if rng.random() < 0.6:
                return phase
        kinds = {name: kind for name, kind in HOOKS.items() if not (self.overlaps and kind.reads_grad)}
        hooks = [hook for hook in phase.hooks if rng.random() < 0.4]
        for _ in range(rng.choice([0, 1, 1] if phase.hooks else [1, 1, 2])):
            hooks.append(Hook(by_share(rng, kinds), self.all_or_some()))
        return replace(phase, hooks=tuple(hooks), hooks_change_late=rng.random() < 0.25)

    def other_watches(self, phase):
        rng, names = self.rng, [f"output{number}" for number in self.feeding]
        hows = rng.sample(list(WATCHERS), rng.choice([0, 1, 1, 1, 1, 2]))
        if rng.random() < 0.3 and not BACKWARDS[phase.backward].independent_outputs:
            extra = rng.choice(self.feeding)
            phase = replace(phase, used=tuple(tuple(sorted({*used, extra})) for used in phase.used))
        return watching(rng, phase, tuple(Hook(how, some(rng, names)) for how in hows))


def watching(rng, phase, watches):
    """An output can be asked for only by a kind of backward that chooses its inputs."""
    if any(WATCHERS[watch.how].asked for watch in watches) and not BACKWARDS[phase.backward].chooses:
        kinds = {name: kind for name, kind in BACKWARDS.items() if kind.chooses and not kind.second_order}
        phase = replace(phase, backward=by_share(rng, kinds))
    return replace(phase, watches=watches)
