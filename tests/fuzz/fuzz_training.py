"""Runs a program on one backend, and records what each step gave.

No step's tensors depend on an earlier step's gradients. So after a backward that raised or was wrong, the next step
can still be compared.
"""

import traceback
import warnings
from dataclasses import dataclass, field

import torch
import torch._functorch.config
import torch._inductor.config
from fuzz_backwards import BACKWARDS, LOSSES
from fuzz_batches import BATCHES
from fuzz_forwards import FORWARDS
from fuzz_layers import noise_calls
from fuzz_models import Model
from fuzz_writes import WRITES

import lazybwd


@dataclass(frozen=True)
class Failure:
    """An exception as text. The exception itself would keep the step's tensors alive."""

    message: str
    trace: str

    @classmethod
    def of(cls, error):
        return cls(f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error, limit=-6)))


@dataclass(frozen=True)
class Step:
    values: dict = field(default_factory=dict)
    """The outputs as the forward returned them, and the state that the step left."""
    gradients: dict = field(default_factory=dict)
    backward_error: Failure | None = None
    warned: bool = False
    """Whether the backward said that it recomputes from a tensor that has changed."""
    forward_error: Failure | None = None
    """From the forward, the loss or the write. It ends the run, since the state may be half updated."""

    @property
    def error(self):
        return self.forward_error or self.backward_error


def train(program, backend=None, *, postponed=(), after_step=lambda: None):
    """Without a backend, this is eager. A write to a `postponed` tensor waits until its step's backward is over."""
    steps = []
    if backend:
        torch.compiler.reset()
    with (
        warnings.catch_warnings(),
        torch._functorch.config.patch(activation_memory_budget=program.memory_budget),
        torch._inductor.config.patch(fallback_random=True, emulate_precision_casts=program.autocast),
    ):
        warnings.simplefilter("ignore", lazybwd.FallbackWarning)
        loop = Loop(program, backend, postponed)
        for index, (phase, used) in enumerate(program.steps()):
            try:
                steps.append(loop.step(index, phase, used))
            except Exception as error:
                if backend is None:  # Only a backward may raise in eager, so the program was drawn wrongly.
                    raise
                return [*steps, Step(forward_error=Failure.of(error))]
            after_step()
    return steps


def copies(tensors):
    return {name: None if tensor is None else tensor.detach().clone() for name, tensor in tensors.items()}


class Loop:
    def __init__(self, program, backend, postponed):
        self.program, self.postponed, self.persistent = program, postponed, {}
        torch.default_generator.manual_seed(program.seed)
        self.model = Model(program.architecture).to(torch.float32 if program.autocast else torch.float64)
        self.function = self.model.forward
        if backend:
            whole = not any(node.after_graph_break for node in program.architecture.nodes)
            options = {"max_variants": program.max_variants} if backend in ("lazybwd", "lazybwd_eager") else None
            self.function = torch.compile(
                self.function, backend=backend, dynamic=program.dynamic, fullgraph=whole, options=options
            )

    def step(self, index, phase, used):
        torch.default_generator.manual_seed(self.program.seed * 1000 + index)
        noise_calls.clear()
        kind, state = BACKWARDS[phase.backward], self.model.tensors()
        written = [(name, state[name]) for name in phase.targets if name in state]
        leaves, values, losses = dict(self.model.named_parameters()), {}, []
        for flight in range(kind.forwards):
            batches = self.batches(phase.rows, flight)
            outputs = self.forward(batches)
            tensors = batches | {f"output{number}": output for number, output in enumerate(outputs)}
            suffix = f" of forward {flight}" if flight else ""
            values |= {name + suffix: value for name, value in copies(tensors).items()}
            leaves |= {name + suffix: each for name, each in batches.items() if each.is_leaf and each.requires_grad}
            written += [(name, tensors[name]) for name in phase.targets if name in tensors]
            losses.append([LOSSES[phase.loss](outputs[number]) for number in used])
            del batches, outputs, tensors  # The backward must work without them, as it does in a real loop.

        self.write(phase, [tensor for name, tensor in written if name not in self.postponed])
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", RuntimeWarning)
            gradients, error = self.backward(kind, losses, leaves, phase.wanted)
        self.write(phase, [tensor for name, tensor in written if name in self.postponed])

        values |= copies(dict(self.model.named_buffers())) | {"the next random numbers": torch.rand(4)}
        self.update()
        return Step(values, gradients, error, any("may differ from eager" in str(each.message) for each in caught))

    def batches(self, rows, flight):
        found = {}
        for index, name in enumerate(self.program.architecture.batches):
            batch = BATCHES[name].make(self.model, rows)
            if BATCHES[name].persistent:
                batch = self.persistent.setdefault((index, rows, flight), torch.empty_like(batch)).copy_(batch)
            found[f"batch{index}"] = batch
        return found

    def forward(self, batches):
        with torch.autocast("cpu", torch.bfloat16, enabled=self.program.autocast):
            return FORWARDS[self.program.forward].call(self.function, *batches.values())

    def write(self, phase, tensors):
        for tensor in tensors:
            WRITES[phase.write.how](tensor)

    def backward(self, kind, losses, leaves, wanted):
        try:
            returned = kind.function(losses, {name: leaves[name] for name in wanted}) or {}
        except Exception as error:
            return {}, Failure.of(error)
        found = {f"the gradient returned for {name}": gradient for name, gradient in returned.items()}
        return copies(found | {f"{name}.grad": leaf.grad for name, leaf in leaves.items()}), None

    def update(self):
        """Every parameter changes at every step, so that a copy kept from an earlier step gives a wrong value."""
        self.model.zero_grad()
        for parameter in self.model.parameters():
            parameter.detach().mul_(0.99)
