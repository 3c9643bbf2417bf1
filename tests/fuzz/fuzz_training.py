"""Runs a program on one backend, and records what each step gave.

Each step starts from the `.grad` and the weights that eager's last step left. So after a backward that raised or was
wrong, the next step can still be compared.
"""

import contextlib
import traceback
import warnings
from dataclasses import dataclass, field, replace

import torch
import torch._functorch.config
import torch._inductor.config
from fuzz_backwards import BACKWARDS, LOSSES
from fuzz_batches import BATCHES, MASKS
from fuzz_carried import Left, follow
from fuzz_comparison import copies
from fuzz_forwards import FORWARDS
from fuzz_grads import GRADS, Former, GradAsTangent
from fuzz_heads import heads_of_any_size
from fuzz_hooking import Hooking
from fuzz_layers import noise_calls
from fuzz_models import Model
from fuzz_programs import STEPPED, TANGENT
from fuzz_readers import Readers
from fuzz_writes import WRITES
from support.haste import reset_compiler
from support.thresholds import ROW_THRESHOLDS, SIZE_THRESHOLDS, patched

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
    """With those that hooks saw."""
    facts: dict = field(default_factory=dict)
    """How often each hook was called, and what became of each `.grad` that was there."""
    weights: dict = field(default_factory=dict)
    """The parameters, if hooks step them."""
    read_errors: dict = field(default_factory=dict)
    left: Left | None = None
    """The `.grad` for the next step. Only a run that follows no other records it."""
    backward_error: Failure | None = None
    bytes_written: int = 0
    """The size of the largest tensor that was changed before the backward."""
    forward_error: Failure | None = None
    """From the forward, the loss or the write. It ends the run, since the state may be half updated."""

    @property
    def error(self):
        return self.forward_error or self.backward_error


def train(program, backend=None, *, eager=None, postponed=(), after_step=lambda: None):
    """Without a backend, this is eager. A write to a `postponed` tensor waits until its step's backward is over.

    `eager` has the steps of the run to follow.
    """
    steps = []
    if backend:
        reset_compiler()
    with (
        warnings.catch_warnings(),
        torch._functorch.config.patch(activation_memory_budget=program.memory_budget),
        torch._inductor.config.patch(fallback_random=True, emulate_precision_casts=program.autocast),
        thresholds(program),
        heads_of_any_size(program),
    ):
        warnings.simplefilter("ignore", lazybwd.FallbackWarning)
        warnings.filterwarnings("ignore", r"Using backward\(\) with create_graph|The \.grad attribute of a Tensor")
        warnings.filterwarnings("ignore", "backward hook .* will not be serialized")
        loop = Loop(program, backend, eager, postponed)
        for index, (phase, number) in enumerate(program.steps()):
            try:
                steps.append(loop.step(index, phase, number))
            except Exception as error:
                if backend is None:  # Only a backward may raise in eager, so the program was drawn wrongly.
                    raise
                return [*steps, Step(forward_error=Failure.of(error))]
            after_step()
    return steps


@contextlib.contextmanager
def thresholds(program):
    size = program.threshold
    values = {} if size is None else {**dict.fromkeys(SIZE_THRESHOLDS, size), "lazybwd.planning.planner.LEAST_SHARE": 0}
    if program.architecture.has_a_mask:
        values |= ROW_THRESHOLDS
    with patched(values):
        yield


def write(change, tensors):
    for tensor in tensors:
        WRITES[change.how](tensor)


def is_a_view_without_a_grad(tensor):
    return not tensor.is_leaf and tensor._base is not None and tensor.grad is None


class Loop:
    def __init__(self, program, backend, eager, postponed):
        self.program, self.eager, self.postponed, self.persistent = program, eager, postponed, {}
        torch.default_generator.manual_seed(program.seed)
        self.model = Model(program.architecture).to(torch.float32 if program.autocast else torch.float64)
        self.parameters = dict(self.model.named_parameters())
        self.hooking = Hooking(self.parameters, steps_weights=STEPPED not in postponed)
        self.function, self.readers = self.model.forward, Readers()
        if backend:
            whole = not any(node.after_graph_break for node in program.architecture.nodes)
            options = {"max_variants": program.max_variants, "skip_padding": program.skip_padding}
            options = options if backend in ("lazybwd", "lazybwd_eager") else None
            self.function = torch.compile(
                self.function, backend=backend, dynamic=program.dynamic, fullgraph=whole, options=options
            )

    def step(self, index, phase, number):
        torch.default_generator.manual_seed(self.program.seed * 1000 + index)
        noise_calls.clear()
        buffers = self.prepare(phase, number, late=False)
        kind, state = BACKWARDS[phase.backward], self.model.tensors()
        written = [(name, state[name]) for name in phase.targets if name in state]
        updated = phase.update.targets if phase.update else ()
        to_update = [state[name] for name in updated if name in state]
        leaves, values, losses = dict(self.parameters), {}, []
        for flight in range(kind.forwards):
            batches = self.batches(phase, flight)
            outputs = self.forward(phase, batches)
            tensors = batches | {f"output{place}": output for place, output in enumerate(outputs)}
            suffix = f" of forward {flight}" if flight else ""
            for_losses = self.without_padding(outputs, batches)
            read = batches if self.program.reads_late else tensors
            if self.program.skip_padding:
                read = batches | {f"output{place}": output for place, output in enumerate(for_losses)}
            values |= {name + suffix: value for name, value in copies(read).items()}
            self.readers.read_at("after the next forward")
            self.readers.hold(phase, number, outputs, suffix)
            leaves |= {name + suffix: each for name, each in batches.items() if each.is_leaf and each.requires_grad}
            leaves |= self.hooking.watch(phase.watches, tensors, suffix)
            written += [(name, tensors[name]) for name in phase.targets if name in tensors]
            to_update += [tensors[name] for name in updated if name in tensors]
            losses.append([self.loss(phase, for_losses[place]) for place in phase.used[number % len(phase.used)]])
            # The backward must work without these, as it does in a real loop.
            del batches, outputs, for_losses, tensors, read

        buffers |= self.prepare(phase, number, late=True)
        self.readers.read_at("before the write")
        write(phase.write, [tensor for name, tensor in written if name not in self.postponed])
        self.readers.read_at("after the write")
        step = self.backward(phase, losses, leaves, buffers)
        write(phase.write, [tensor for name, tensor in written if name in self.postponed])
        self.readers.read_at("after the backward")
        write(phase.update, to_update)

        step = replace(
            step,
            values=values | copies(dict(self.model.named_buffers())) | {"the next random numbers": torch.rand(4)},
            weights=copies(self.parameters) if phase.steps_weights else {},
            bytes_written=max((tensor.nbytes for _, tensor in written), default=0),
        )
        return self.end(index, step)

    def prepare(self, phase, number, late):
        """Changes the hooks and `.grad`, if this is the time for it. Returns any buffer that holds `.grad`."""
        if late == phase.hooks_change_late:
            self.hooking.change_to(phase.hooks)
        treatment = phase.treatment
        if late != treatment.late or number % treatment.period:
            return {}
        parameters = [self.parameters[name] for name in treatment.targets or self.parameters]
        return {"the buffer of .grad": GRADS[treatment.how].function(parameters)}

    def batches(self, phase, flight):
        found, rows = {}, phase.rows
        for index, name in enumerate(self.program.architecture.batches):
            kind = (BATCHES | MASKS)[name]
            batch = kind.make(phase.padding if name in MASKS else self.model, rows)
            if kind.persistent:
                batch = self.persistent.setdefault((index, rows, flight), torch.empty_like(batch)).copy_(batch)
            found[f"batch{index}"] = batch
        return found

    def forward(self, phase, batches):
        self.model.requires_grad_(not phase.frozen)
        with torch.autocast("cpu", torch.bfloat16, enabled=self.program.autocast):
            outputs = FORWARDS[phase.forward or self.program.forward].call(self.function, *batches.values())
        self.model.requires_grad_()
        return outputs

    def without_padding(self, outputs, batches):
        masked = self.program.architecture.masked_outside
        return [
            output.masked_fill(batches["batch1"].view(-1, 1) == 0, 0) if place in masked else output
            for place, output in enumerate(outputs)
        ]

    def loss(self, phase, output):
        if phase.tangent:
            return GradAsTangent.apply(output, lambda: self.parameters[phase.tangent], TANGENT in self.postponed)
        if output.dtype is torch.bfloat16 and not self.program.autocast:
            output = output.view_as(output)  # Chunks would round less often than eager, and float64's tolerance holds.
        return LOSSES[phase.loss](output)

    def backward(self, phase, losses, leaves, buffers):
        former = {name: Former(each) for name, each in self.parameters.items() if each.grad is not None}
        try:
            returned = BACKWARDS[phase.backward].function(losses, {name: leaves[name] for name in phase.inputs}) or {}
        except Exception as error:
            return Step(backward_error=Failure.of(error))
        finally:
            counts, seen = self.hooking.take_calls()
        found = {f"the gradient returned for {name}": gradient for name, gradient in returned.items()}
        if BACKWARDS[phase.backward].chooses:  # A retained view may get its gradient where eager stops short of it.
            leaves = {name: each for name, each in leaves.items() if not is_a_view_without_a_grad(each)}
        found |= {f"{name}.grad": leaf.grad for name, leaf in leaves.items()}
        found |= {f"the former {name}.grad": old.grad for name, old in former.items() if not old.is_kept()}
        fates = {f"the former {name}.grad": old.fate() for name, old in former.items()}
        return Step(gradients=copies(found | buffers) | seen, facts=counts | fates)

    def end(self, index, step):
        """Every parameter changes at every step, so that a copy kept from an earlier step gives a wrong value."""
        if self.eager:
            follow(self.parameters, self.eager[index], failed=bool(step.error))
        else:
            step = replace(step, left=Left(self.parameters))
        for parameter in self.parameters.values():
            parameter.detach().mul_(0.99)
        self.readers.read_at("after the update")
        values, errors = self.readers.take()
        return replace(step, values=step.values | values, read_errors=errors)
