"""Compares a backend's run of a program with eager's, and gives each step a verdict.

A value that differs from eager's is wrong, whatever stock gives. Stock runs only if a step raises or is wrong, to tell
whether it can run that step at all, and for the report. It then runs without hooks and watchers, which it gets wrong.
"""

import enum
import functools
from dataclasses import dataclass, replace

import torch
from fuzz_backwards import BACKWARDS
from fuzz_batches import BATCHES, MASKS, computed
from fuzz_comparison import EXACT, difference, other_facts
from fuzz_coverage import Coverage
from fuzz_programs import Program
from fuzz_training import train

from lazybwd.cut.exposure import SMALL_BYTES

STOCK = {"lazybwd_eager": "aot_eager", "lazybwd": "inductor"}
"""For each of our backends, the stock one that it is held against."""
CHANGED = ("modified by an inplace operation", "has changed since the forward", "changed in place since that forward")
MISSES_A_WATCHER = ("as a hook has replaced it", "eager's backward would pass through that output")


class Verdict(enum.Enum):
    PASS = "equal to eager"
    REFUSED_AS_STOCK = "refused, with its cause, a backward that stock cannot run"
    REFUSED_A_WRITE = "refused, after a write to a tensor that eager saved for these outputs"
    REFUSED_A_WATCHER = "refused, where a watched output would have missed a gradient"
    WRONG = "wrong"
    ERROR = "errors that stock does not have, or that name no cause"
    EAGER_RAISES = "not compared, since eager raises"
    EAGER_READS_WRITE = "not compared, since the write changes eager's gradient"
    STOCK_CANNOT_RUN = "not compared, since the forward or the write raises in stock too"


FINDINGS = (Verdict.WRONG, Verdict.ERROR)
REFUSALS = (Verdict.REFUSED_AS_STOCK, Verdict.REFUSED_A_WRITE, Verdict.REFUSED_A_WATCHER)
COMPARED = (Verdict.PASS, *REFUSALS, *FINDINGS)


@dataclass(frozen=True)
class Outcome:
    program: Program
    verdicts: list[tuple[Verdict, str]]
    """A verdict and its reason for each step."""
    coverage: Coverage
    large_writes: int
    """The steps that were compared after a write to a tensor that is too large to be copied as a matter of course."""

    def has(self, *wanted):
        return any(verdict in wanted for verdict, _ in self.verdicts)

    def report(self, wanted=FINDINGS):
        """The program, and the first step of each phase that has one of these verdicts."""
        found = {}
        for index, ((phase, _), (verdict, reason)) in enumerate(zip(self.program.steps(), self.verdicts)):
            if verdict in wanted:
                line = f"seed {self.program.seed}, step {index}, {verdict.name}"
                found.setdefault((phase, verdict), f"{line}: {reason}" if reason else line)
        return "\n".join([str(self.program), *found.values()])


def check(program, backend, stock=None):
    """A backend that is not one of ours needs `stock`, the name of the one to hold it against."""
    coverage, judge = Coverage(), Judge(program, backend, stock or STOCK[backend])
    with coverage.observing():
        steps = train(program, backend, eager=judge.eager, after_step=coverage.observe)
    verdicts = [judge.verdict(index, step) for index, step in enumerate(steps)]
    if coverage.failed_on_rows and verdicts[-1][0] not in FINDINGS:
        verdicts[-1] = Verdict.ERROR, coverage.failed_on_rows
    large = [step.bytes_written > SMALL_BYTES and verdict in COMPARED for step, (verdict, _) in zip(steps, verdicts)]
    return Outcome(program, verdicts, coverage, sum(large))


class Judge:
    def __init__(self, program, backend, stock):
        self.program, self.backend, self.stock = program, backend, stock
        is_rounded = any(".float()" in line for line in program.architecture.ending)
        self.tolerance = 0.06 if program.autocast else 1e-5 if is_rounded else 1e-8
        self.written = frozenset(name for phase in program.phases for name in phase.written)
        self.eager = train(program)
        self.runs = functools.cache(self.train)

    @functools.cached_property
    def without_hooks(self):
        program = self.program.without_hooks()
        return self if program == self.program else Judge(program, self.backend, self.stock)

    def train(self, backend, postponed):
        if not (backend or postponed):
            return self.eager
        if backend != self.stock:
            return train(self.program, backend, eager=self.eager, postponed=postponed)
        # With donated buffers, stock refuses `retain_graph` after a backward without it, and would excuse any error.
        with torch._functorch.config.patch(donated_buffer=False):
            return train(self.program, backend, eager=self.eager, postponed=postponed)

    def step(self, backend, index, postponed=frozenset()):
        """If the run ended earlier, this is the step that ended it."""
        return self.runs(backend, postponed)[: index + 1][-1]

    def verdict(self, index, ours):
        phase, eager = self.program.steps()[index][0], self.step(None, index)
        if ours.forward_error:
            excused = self.without_hooks.step(self.stock, index).forward_error
            return Verdict.STOCK_CANNOT_RUN if excused else Verdict.ERROR, ours.forward_error.trace
        for name, trace in ours.read_errors.items():
            if trace.splitlines()[-1:] != eager.read_errors.get(name, "").splitlines()[-1:]:  # Eager may refuse it too.
                return Verdict.ERROR, f"{name} raised:\n{trace}"
        for name, want in eager.values.items():
            if found := difference({name: ours.values[name]}, {name: want}, self.tolerance):
                return Verdict.WRONG, found
        if eager.error:
            return Verdict.EAGER_RAISES, eager.error.message
        if phase.written and self.reads(None, index, self.written):
            return Verdict.EAGER_READS_WRITE, ""
        if ours.error:
            if refusal := self.refusal(index, phase, ours.error.message):
                return refusal, ours.error.message
            return Verdict.ERROR, f"{ours.error.trace}Stock, without hooks: {self.stock_fault(index) or 'right'}"
        if found := other_facts(ours.facts, eager.facts):
            return Verdict.WRONG, found
        if not (found := self.other_values(ours, eager.gradients, eager.weights)):
            return Verdict.PASS, ""
        return Verdict.WRONG, f"{found}\nStock, without hooks: {self.stock_fault(index) or 'right'}"

    def other_values(self, ours, gradients, weights):
        found = difference(ours.gradients, gradients, self.tolerance)
        return found or difference(ours.weights, weights, self.tolerance)

    def stock_raises(self, index):
        return bool(self.without_hooks.step(self.stock, index).error)

    def stock_fault(self, index):
        stock, eager = self.without_hooks.step(self.stock, index), self.without_hooks.step(None, index)
        if stock.error:
            return stock.error.message.splitlines()[0]
        return difference(stock.gradients, eager.gradients, self.tolerance, none_is_zeros=True)

    def reads(self, backend, index, targets):
        """Whether the backend gives other gradients if the writes to these tensors come after the backward."""
        early, late = self.step(backend, index), self.step(backend, index, targets)
        return not (early.error or late.error) and bool(difference(early.gradients, late.gradients, EXACT))

    def refusal(self, index, phase, message):
        """The verdict for an error, if it names a cause that this step has."""
        if any(cause in message for cause in MISSES_A_WATCHER):
            return Verdict.REFUSED_A_WATCHER if phase.watches else None
        if "lazybwd must replay" in message:
            return Verdict.REFUSED_AS_STOCK if self.stock_raises(index) else None
        if "through the graph a second time" in message and BACKWARDS[phase.backward].independent_outputs:
            # The engine visits a computed batch in each of these backwards, and the first has freed its history.
            is_computed = any((BATCHES | MASKS)[name].make is computed for name in self.program.architecture.batches)
            return Verdict.REFUSED_AS_STOCK if is_computed and self.stock_raises(index) else None
        if any(cause in message for cause in CHANGED) and self.eager_saves_a_target(index):
            return Verdict.REFUSED_A_WRITE
        return None

    def eager_saves_a_target(self, index):
        """A backward of every gradient reads all that eager has saved for the step's outputs."""
        program = self.without_hooks.program
        phase = program.steps()[index][0]
        # A checkpoint's recomputation reads its layer's tensors as they are now, even if no gradient depends on one.
        inside = [f"layer{n}." for n, node in enumerate(program.architecture.nodes) if node.checkpointed]
        if any(name.startswith(tuple(inside)) for name in phase.targets):
            return True
        if not phase.write or not BACKWARDS[phase.backward].chooses:
            return False
        phases = (replace(each, backward="plain") if each is phase else each for each in program.phases)
        judge = Judge(replace(program, phases=tuple(phases)), self.backend, self.stock)
        return bool(judge.step(None, index).error) or judge.reads(None, index, frozenset(phase.targets))
