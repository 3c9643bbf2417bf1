"""Compares a backend's run of a program with eager's, and gives each step a verdict.

Stock runs only if some step differs from eager's, to tell whether it does any better.
"""

import enum
import functools
from dataclasses import dataclass, replace

import torch
from fuzz_backwards import BACKWARDS
from fuzz_comparison import EXACT, difference
from fuzz_coverage import Coverage
from fuzz_programs import Program
from fuzz_training import train

STOCK = {"lazybwd_eager": "aot_eager", "lazybwd": "inductor"}
"""For each of our backends, the stock one that it is held against."""
CAUSES = ("lazybwd must replay", "modified by an inplace operation", "through the graph a second time")
"""Even where stock raises, an error must name its cause with one of these. Anything else is a crash."""


class Verdict(enum.Enum):
    PASS = "equal to eager"
    REFUSAL = "refused, where stock raises too"
    STOCK_READS_WRITE = "changed by a write that stock's backward reads, so stock is wrong too"
    WARNED = "changed, with a warning, by a write to what eager or stock saved for the backward"
    WRONG = "wrong"
    ERROR = "errors that stock does not have, or that name no cause"
    EAGER_RAISES = "not compared, since eager raises"
    EAGER_READS_WRITE = "not compared, since the write changes eager's gradient"
    STOCK_CANNOT_RUN = "not compared, since the forward or the write raises in stock too"


FINDINGS = (Verdict.WRONG, Verdict.ERROR)
COMPARED = (Verdict.PASS, Verdict.REFUSAL, Verdict.STOCK_READS_WRITE, Verdict.WARNED, *FINDINGS)


@dataclass(frozen=True)
class Outcome:
    program: Program
    verdicts: list[tuple[Verdict, str]]
    """A verdict and its reason for each step."""
    coverage: Coverage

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
    coverage = Coverage()
    steps = train(program, backend, after_step=coverage.observe)
    judge = Judge(program, backend, stock or STOCK[backend])
    return Outcome(program, [judge.verdict(index, step) for index, step in enumerate(steps)], coverage)


class Judge:
    def __init__(self, program, backend, stock):
        self.program, self.backend, self.stock = program, backend, stock
        self.tolerance = 0.06 if program.autocast else 1e-8
        self.targets = frozenset(name for phase in program.phases for name in phase.targets)
        self.runs = functools.cache(self.train)

    def train(self, backend, postponed):
        if backend != self.stock:
            return train(self.program, backend, postponed=postponed)
        # With donated buffers, stock refuses `retain_graph` after a backward without it, and would excuse any error.
        with torch._functorch.config.patch(donated_buffer=False):
            return train(self.program, backend, postponed=postponed)

    def step(self, backend, index, postponed=frozenset()):
        """If the run ended earlier, this is the step that ended it."""
        return self.runs(backend, postponed)[: index + 1][-1]

    def verdict(self, index, ours):
        phase, eager = self.program.steps()[index][0], self.step(None, index)
        if ours.forward_error:
            excused = self.step(self.stock, index).forward_error
            return Verdict.STOCK_CANNOT_RUN if excused else Verdict.ERROR, ours.forward_error.trace
        for name, want in eager.values.items():
            if found := difference({name: ours.values[name]}, {name: want}, self.tolerance):
                return Verdict.WRONG, found
        if eager.error:
            return Verdict.EAGER_RAISES, eager.error.message
        if phase.write and self.reads(None, index, self.targets):
            return Verdict.EAGER_READS_WRITE, ""
        if ours.error:
            if self.step(self.stock, index).error and any(cause in ours.error.message for cause in CAUSES):
                return Verdict.REFUSAL, ours.error.message
            return Verdict.ERROR, f"{ours.error.trace}Stock: {self.stock_fault(index) or 'right'}"
        if not (found := difference(ours.gradients, eager.gradients, self.tolerance)):
            return Verdict.PASS, ""
        if phase.write and self.is_due_to_the_write(index, phase, ours.warned):
            return Verdict.WARNED if ours.warned else Verdict.STOCK_READS_WRITE, found
        return Verdict.WRONG, f"{found}\nStock: {self.stock_fault(index) or 'right'}"

    def stock_fault(self, index):
        stock = self.step(self.stock, index)
        if stock.error:
            return stock.error.message.splitlines()[0]
        return difference(stock.gradients, self.step(None, index).gradients, self.tolerance, none_is_zeros=True)

    def reads(self, backend, index, targets):
        """Whether the backend gives other gradients if the writes to these tensors come after the backward."""
        early, late = self.step(backend, index), self.step(backend, index, targets)
        return not (early.error or late.error) and bool(difference(early.gradients, late.gradients, EXACT))

    def is_due_to_the_write(self, index, phase, warned):
        """A write to one tensor that stock reads must not excuse reading another, or any other fault in that step."""
        judge = self
        if (warned or self.step(self.stock, index).error) and BACKWARDS[phase.backward].forwards == 1:
            # A plain backward shows all that was saved, and stock can run it.
            phases = (replace(each, backward="plain") if each is phase else each for each in self.program.phases)
            judge = Judge(replace(self.program, phases=tuple(phases)), self.backend, self.stock)
        readers = [self.stock, None] if warned else [self.stock] if judge.stock_fault(index) else []
        read = [name for name in phase.targets if any(judge.reads(each, index, frozenset([name])) for each in readers)]
        ours = self.step(self.backend, index, frozenset(read))
        return not (ours.error or difference(ours.gradients, self.step(None, index).gradients, self.tolerance))
