"""Holds a loop's outputs until the moment at which it reads them."""

import re

from fuzz_comparison import copy_of
from support.reads import READS


class Readers:
    def __init__(self):
        self._waiting, self._values, self._refused = [], {}, {}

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
            except RuntimeError as error:
                if not (weights := refused_weights(error)):
                    raise
                self._refused[name] = weights

    def take(self):
        """The values that were read since the last call, and for each refused read the weights that it named."""
        found = self._values, self._refused
        self._values, self._refused = {}, {}
        return found


def refused_weights(error):
    named = re.search(r"cannot do so, because (.+) has changed since the forward", str(error))
    return named and named[1].split(", ")
