"""DPO and distillation without whole logits: as an expert would write them, and with Liger's chunked losses.

Each works on a `WithAFrozenModel`, and returns the loss.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch._dynamo
import torch.nn.functional as F
from torch import Tensor

from models import packed
from models.heads.hand_tuned import IGNORED, WithGradient, chunk_rows, grad_of, matmul_dtype
from models.heads.rewrites import LIGER, Body, available
from models.task import BY_HAND, Compile, Rewrite, Task

BETA, TEMPERATURE = 0.1, 2.0
Forward = Callable[..., Tensor]


def answers(mask: Tensor) -> Tensor:
    """The second half of each text."""
    return mask.bool() & (mask.cumsum(1) > mask.sum(1, keepdim=True) // 2)


def preference_loss(trained: Tensor, frozen: Tensor) -> Tensor:
    """From each answer's log-probability under both models."""
    chosen, rejected = (trained - frozen).chunk(2)
    return -F.logsigmoid(BETA * (chosen - rejected)).mean()


def _chunks(*tensors: Tensor) -> Any:
    size = packed.CPU_CHUNK_ROWS if tensors[0].is_cpu else chunk_rows(tensors[0].device)
    return zip(*(tensor.split(size) for tensor in tensors))


def _with_any_rows(*tensors: Tensor) -> tuple[Tensor, ...]:
    """The last chunk is shorter, and would otherwise be compiled again."""
    for tensor in tensors:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensors


def _picked(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.float().log_softmax(1).gather(1, labels[:, None])[:, 0]


def _gradient_of_picked(logits: Tensor, labels: Tensor, tangent: Tensor) -> Tensor:
    is_label = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device) == labels[:, None].int()
    return ((is_label.float() - logits.float().softmax(1)) * tangent[:, None]).to(logits.dtype)


class _LogProbabilities(torch.autograd.Function):
    """Of one label in each row. The backward computes the logits again."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, labels: Tensor, kernels: tuple[Forward, Forward]) -> Tensor:
        ctx.save_for_backward(states, weight, labels)
        picked, ctx.gradient = kernels
        return torch.cat([picked(*_with_any_rows(rows @ weight.T, its)) for rows, its in _chunks(states, labels)])

    @staticmethod
    def backward(ctx: Any, tangent: Tensor) -> tuple[Tensor, Tensor, None, None]:
        states, weight, labels = ctx.saved_tensors
        for_states, for_weight = [], torch.zeros_like(weight)
        for rows, *others in _chunks(states, labels, tangent):
            gradient = ctx.gradient(*_with_any_rows(rows @ weight.T, *others))
            for_states.append(gradient @ weight)
            for_weight.addmm_(gradient.T, rows)
        return torch.cat(for_states), for_weight, None, None


def preference_by_hand(task: Task, compile: Compile) -> Forward:
    """Both models pack their rows, and their last layers and heads run only the answers."""
    models: Any = task.model
    states_of, kernels = compile(packed.labelled_states), (compile(_picked), compile(_gradient_of_picked))

    def forward(input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        places = packed.places_of(attention_mask)
        labelled = packed.places_of(F.pad(answers(attention_mask)[:, 1:], (0, 1)).flatten()[places])
        ids, rows = packed.with_any_length(input_ids), places[labelled]

        def scores(model: Any) -> Tensor:
            weight = model.lm_head.weight.to(matmul_dtype(model.lm_head.weight))
            states = states_of(model.base_model, ids, places, labelled).to(weight.dtype)
            picked = _LogProbabilities.apply(states, weight, input_ids.flatten()[rows + 1], kernels)
            return picked.new_zeros(len(ids)).index_add(0, rows // ids.shape[1], picked)

        with torch.no_grad():
            frozen = scores(models.frozen)
        return preference_loss(scores(models.trained), frozen)

    return forward


def _divergence_and_gradient(student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    """The sum of the rows' divergences, and its gradient by the student's logits."""
    ours, theirs = ((logits.float() / TEMPERATURE).log_softmax(1) for logits in (student, teacher))
    wanted = theirs.exp()
    return (wanted * (theirs - ours)).sum(), ((ours.exp() - wanted) / TEMPERATURE).to(student.dtype)


def distillation_by_hand(task: Task, compile: Compile) -> Forward:
    """The weight's gradient goes straight into `.grad`, so the loss must get one backward, with a tangent of one."""
    student, teacher = map(Body, task.model.children())
    bodies, kernel = (compile(student), compile(teacher)), compile(_divergence_and_gradient)

    def forward(input_ids: Tensor) -> Tensor:
        with torch.no_grad():
            targets = bodies[1](input_ids)
        states, is_training, dtype = bodies[0](input_ids), torch.is_grad_enabled(), matmul_dtype(student.head.weight)
        with torch.no_grad():
            ours, theirs = student.head.weight.to(dtype), teacher.head.weight.to(dtype)
            loss, for_states, share = states.new_zeros((), dtype=torch.float32), [], 1 / len(states)
            for rows, others in _chunks(states.to(dtype), targets.to(dtype)):
                part, gradient = kernel(*_with_any_rows(rows @ ours.T, others @ theirs.T))
                loss.add_(part, alpha=share)
                if is_training:
                    for_states.append(gradient @ ours * share)
                    _add_product(grad_of(student.head.weight), gradient.T, rows, share)
        return WithGradient.apply(states, loss, torch.cat(for_states).to(states.dtype)) if is_training else loss

    return forward


def _add_product(total: Tensor, left: Tensor, right: Tensor, share: float) -> None:
    """Under autocast, `.grad` is wider than the matmul's operands."""
    total.addmm_(left, right, alpha=share) if total.dtype == left.dtype else total.add_(left @ right, alpha=share)


def _with_liger(loss: Callable[..., Tensor], task: Task, compile: Compile) -> Forward:
    """Only the two bodies are compiled. Liger compiles its own chunks."""
    models: Any = task.model
    trained, frozen = (compile(model.base_model) for model in (models.trained, models.frozen))

    def forward(**inputs: Tensor) -> Tensor:
        with torch.no_grad():
            others = frozen(**inputs).last_hidden_state
        weights = models.trained.lm_head.weight, models.frozen.lm_head.weight
        return loss(trained(**inputs).last_hidden_state, others, *weights, **inputs)

    return forward


def _liger_preference(states: Tensor, others: Tensor, ours: Tensor, theirs: Tensor, **inputs: Tensor) -> Tensor:
    from liger_kernel.chunked_loss import LigerFusedLinearDPOLoss

    labels = inputs["input_ids"].masked_fill(~answers(inputs["attention_mask"]), IGNORED)[:, 1:]
    return LigerFusedLinearDPOLoss(IGNORED, BETA)(ours, states[:, :-1], labels, None, others[:, :-1], theirs)[0]


def _liger_distillation(states: Tensor, others: Tensor, ours: Tensor, theirs: Tensor, input_ids: Tensor) -> Tensor:
    """With a `beta` of zero, its Jensen-Shannon loss is the KL divergence."""
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

    loss = LigerFusedLinearJSDLoss(weight_hard_loss=0.0, weight_soft_loss=1.0, beta=0.0, temperature=TEMPERATURE)
    return loss(states.flatten(0, 1), ours, others.flatten(0, 1), theirs, input_ids.flatten())


def _available(device: str, by_hand: Rewrite, with_liger: Callable[..., Tensor]) -> dict[str, Rewrite]:
    return {BY_HAND: by_hand} | ({LIGER: partial(_with_liger, with_liger)} if LIGER in available(device) else {})


def for_preference(device: str) -> dict[str, Rewrite]:
    return _available(device, preference_by_hand, _liger_preference)


def for_distillation(device: str) -> dict[str, Rewrite]:
    return _available(device, distillation_by_hand, _liger_distillation)
