"""Holds a loop's outputs until the moment at which it reads them."""

import traceback

from fuzz_comparison import copy_of
from support.reads import READS


class Readers:
    def __init__(self):
        self._waiting, self._values, self._errors = [], {}, {}

    def hold(self, phase, number, outputs, suffix):
        for index, read in enumerate(phase.reads):
            for place in read.targets if number % read.period == 0 else ():
                name = f"output{place}{suffix}, in read {index} ({read.how}, {read.moment})"
                self._waiting.append((read.moment, name, READS[read.how], outputs[place]))

    def read_at(self, moment):
        due = [each for each in self._waiting if each[0] == moment]
        self._waiting = [each for each in self._waiting if each[0] != moment]
        for _, name, read, output in due:
            try:
                self._values[name] = copy_of(read(output))
            except Exception:
                self._errors[name] = traceback.format_exc(limit=-6)

    def take(self):
        """The values that were read since the last call, and the trace of each read that raised."""
        found = self._values, self._errors
        self._values, self._errors = {}, {}
        return found
