"""Keeps a phase's hooks on a model, and records their calls."""

import collections
import functools

import torch
from fuzz_comparison import copy_of
from fuzz_hooks import HOOKS, WATCHERS


class Hooking:
    def __init__(self, parameters, steps_weights):
        """Without `steps_weights`, an optimiser in a hook steps a copy."""
        self._parameters, self._steps_weights = parameters, steps_weights
        self._handles, self._seen = {}, collections.defaultdict(list)

    def change_to(self, hooks):
        """A hook that is there already stays as it is."""
        wanted = [(hook.how, name) for hook in hooks for name in hook.targets]
        for key in [key for key in self._handles if key not in wanted]:
            self._handles.pop(key).remove()
        for how, name in wanted:
            if (how, name) not in self._handles:
                kind, see = HOOKS[how], functools.partial(self._see, f"the hook {how} on {name}")
                options = {"alias": kind.alias if self._steps_weights else copy_of} if kind.alias else {}
                self._handles[how, name] = kind.register(self._parameters[name], see, **options)

    def watch(self, watches, tensors, suffix):
        """Returns the outputs that must live until the backward."""
        held = {}
        for watch in watches:
            kind = WATCHERS[watch.how]
            for name in watch.targets:
                kind.register(tensors[name], functools.partial(self._see, f"the hook {watch.how} on {name}{suffix}"))
                if kind.holds:
                    held[name + suffix] = tensors[name]
        return held

    def take_calls(self):
        """How often each hook was called since the last time, and what each call saw."""
        seen, self._seen = self._seen, collections.defaultdict(list)
        counts = {f"the number of calls of {hook}": len(calls) for hook, calls in seen.items()}
        return counts, {f"what call {n} of {hook} saw": each for hook in seen for n, each in enumerate(seen[hook])}

    def _see(self, hook, gradient):
        with torch.no_grad():
            self._seen[hook].append(copy_of(gradient))
