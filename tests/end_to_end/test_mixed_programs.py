"""Random programs of forwards, backwards and updates, step for step beside eager."""

import copy

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test
from support import SETTLING_STEPS, Heads, assert_same
from support.haste import reset_compiler
from support.views import LAYOUTS
from torch import nn

import lazybwd

ROWS = 256
HEADS = st.sampled_from([(0,), (1,), (0, 1)])
WANTED = st.sampled_from(["all", "input", "trunk"])
CHANGED = "modified by an inplace operation"


class Training(RuleBasedStateMachine):
    backend = "lazybwd_eager"
    later_plans = 0

    def __init__(self):
        super().__init__()
        if self.backend == "lazybwd_eager":
            reset_compiler()
        torch.manual_seed(0)
        self.reference = Heads(nn.BatchNorm1d(32))
        self.model = copy.deepcopy(self.reference)
        self.compiled = torch.compile(self.model, backend=self.backend, fullgraph=True, options={"max_variants": 64})
        self.in_flight = []

    def teardown(self):
        type(self).later_plans += lazybwd.stats()["plans"] > 1
        assert lazybwd.stats()["replays"] == 0

    @rule()
    def forward(self):
        x = torch.randn(ROWS, 32, requires_grad=True)
        got, want = self.compiled(x * 2), self.reference(x * 2)
        assert_same((got, list(self.model.buffers())), (want, list(self.reference.buffers())), 1e-3)
        self.in_flight.append({"x": x, "got": got, "want": want})

    @precondition(lambda self: self.in_flight)
    @rule(which=st.integers(0, 3), heads=HEADS, wanted=WANTED, layout=st.sampled_from(LAYOUTS), retain=st.booleans())
    def backward(self, which, heads, wanted, layout, retain):
        index = -1 - which % len(self.in_flight)
        call = self.in_flight[index] if retain else self.in_flight.pop(index)
        tangents = [layout(*call["want"][head].shape) / ROWS for head in heads]

        def gradients(model, outputs):
            weights = {"all": model.parameters(), "input": [], "trunk": model.trunk.parameters()}[wanted]
            ends = [outputs[head] for head in heads]
            try:
                return torch.autograd.grad(ends, [call["x"], *weights], tangents, retain, allow_unused=True)
            except RuntimeError as error:
                assert CHANGED in str(error)
                return None

        got, want = gradients(self.model, call["got"]), gradients(self.reference, call["want"])
        assert_same(got, want, 1e-3)

    @rule(heads=HEADS, wanted=WANTED)
    def steady_steps(self, heads, wanted):
        for _ in range(SETTLING_STEPS):
            self.forward()
            self.backward(0, heads, wanted, torch.randn, False)
        self.forward()

    @rule(name=st.sampled_from(["main.weight", "side.2.weight", "side.2.bias"]))
    def update(self, name):
        for model in (self.model, self.reference):
            model.get_parameter(name).detach().mul_(0.9)


@pytest.mark.parametrize(
    ("backend", "programs"), [("lazybwd_eager", 12), pytest.param("lazybwd", 6, marks=pytest.mark.slow)]
)
def test_random_programs_match_eager(backend, programs):
    machine = type("Machine", (Training,), {"backend": backend})
    limits = settings(
        max_examples=programs,
        stateful_step_count=25,
        derandomize=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(machine, settings=limits)
    assert machine.later_plans > 0
